import assert from 'node:assert/strict';
import { type TestContext, test } from 'node:test';
import { usePolling } from '../src/views/polling';
import { settle, show } from './page';

Object.assign(globalThis, { innerHeight: 800 });

/** Polls each second until the answer is "done". An error among the answers is thrown. */
async function poller(t: TestContext, ...answers: (string | Error)[]) {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  const box = { width: 100, top: 0, bottom: 100 };
  const element = { current: { getBoundingClientRect: () => box } as HTMLElement };
  const ask = t.mock.fn(async () => {
    const answer = answers.shift();
    if (answer instanceof Error) throw answer;
    return answer;
  });
  function Shown() {
    const { value, trouble } = usePolling(ask, (answer) => (answer === 'done' ? null : 1000), element);
    return [value, trouble].join('|');
  }
  const page = show(<Shown />);
  await settle();
  const after = async (ms: number) => {
    t.mock.timers.tick(ms);
    await settle();
    return page.textContent;
  };
  return { page, box, ask, after };
}

test('the last answer stays through trouble, and polling ends when it is told to', async (t) => {
  const { ask, after } = await poller(t, 'first', new Error('down'), 'done');
  const seen = [await after(999), await after(1), await after(2999), await after(1), await after(60_000)];
  assert.deepEqual(seen, ['first|', 'first|down', 'first|down', 'done|', 'done|']);
  assert.equal(ask.mock.callCount(), 3);
});

test('polling rests while its element is out of sight', async (t) => {
  const { box, after } = await poller(t, 'first', 'second');
  box.top = 900;
  assert.equal(await after(5000), 'first|');
  box.top = 0;
  assert.equal(await after(250), 'second|');
});

test('polling ends with its component', async (t) => {
  const { page, ask, after } = await poller(t, 'first', 'second');
  show(null, page);
  await after(5000);
  assert.equal(ask.mock.callCount(), 1);
});
