import assert from 'node:assert/strict';
import { test } from 'node:test';
import { ServerConnection } from '@jupyterlab/services';
import { Api } from '../src/lab/api';

const JOB = { name: 'train', id: '7' };

function serverThat(answer: (request: Request) => Response) {
  const fetch = async (request: RequestInfo) => answer(request as Request);
  return new Api(ServerConnection.makeSettings({ baseUrl: 'http://hub.test/user/ada/', fetch, Request, Headers }));
}

test("a search reaches the server as it was typed, under the hub's base", async () => {
  let url = new URL('http://unset.test');
  const api = serverThat((request) => {
    url = new URL(request.url);
    return Response.json({});
  });
  await api.log(JOB, { instance: 'all', search: 'a&b=#1 +%', until: 0 });
  assert.equal(url.pathname, '/user/ada/jupyter-trainer/jobs/train/log');
  assert.deepEqual(
    ['id', 'search', 'until'].map((key) => url.searchParams.get(key)),
    ['7', 'a&b=#1 +%', '0'],
  );
});

test('a deleted job is told from a server without the extension', async () => {
  assert.equal(await serverThat(() => Response.json({ message: 'No job.' }, { status: 404 })).job(JOB), null);
  await assert.rejects(serverThat(() => new Response('<html>', { status: 404 })).job(JOB), /does not have jupyter-tr/);
});

test('each failure says what to do', async () => {
  const failures: [() => Response, RegExp][] = [
    [() => Response.json({ message: 'It has not started.' }, { status: 409 }), /It has not started/],
    [() => Response.json({}, { status: 403 }), /Log in again/],
    [() => Response.json({}, { status: 500 }), /server's log/],
    [() => new Response('<html>Log in</html>'), /does not answer/],
    [() => assert.fail('The network is down.'), /does not answer/],
  ];
  for (const [answer, words] of failures) await assert.rejects(serverThat(answer).stop(JOB), words);
});

test("a port on a remote server is reached through Jupyter's proxy, or not at all", async () => {
  const urlOf = (hostname: string, is_there: boolean) => {
    Object.assign(globalThis, { location: { hostname } });
    return serverThat(() => Response.json({ is_there })).urlOf(6006);
  };
  assert.equal(await urlOf('hub.test', true), 'http://hub.test/user/ada/proxy/6006/');
  assert.equal(await urlOf('localhost', false), 'http://127.0.0.1:6006/');
  await assert.rejects(urlOf('hub.test', false), /pip install jupyter-server-proxy/);
});
