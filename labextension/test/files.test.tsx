import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { Fetched, Job } from '../src/model';
import { Card } from '../src/views/card';
import type { FileSource } from '../src/views/files';
import { press, settle, show, texts } from './page';
import { summary } from './samples';

const log = { isWhole: true, read: async () => ({ lines: [], total: 0, matches: 0 }) };
const list = async () => ({ files: ['a', 'b'].map((path) => ({ path, bytes: 1, is_here: false })), total: 2 });

function card(files: FileSource | undefined, is_remote = true) {
  const details = { image: null, bytes_sent: 0, instances: [], charts: [], chart_hints: [], loads: [], events: [] };
  const job: Job = { ...summary(), ...details, question: null, is_remote };
  return show(<Card job={job} log={log} files={files} actions={[]} pane={null} />);
}

test('only a remote job whose files can be asked for has the tab', () => {
  const source = { list, fetch: async () => ({ said: [] }) };
  const last = [card(source), card(source, false), card(undefined)].map((page) => texts(page, '[role=tab]').pop());
  assert.deepEqual(last, ['Files', 'Events', 'Events']);
});

test('fetches take turns, outlast their pane, and keep a failure in view', async (t) => {
  const calls: { resolve(fetched: Fetched): void; reject(error: Error): void }[] = [];
  const fetch = t.mock.fn((_: string) => new Promise<Fetched>((resolve, reject) => calls.push({ resolve, reject })));
  const page = card({ list, fetch });
  const open = async (name: string) => {
    await press(page, name);
    await settle();
  };
  await open('Files');
  for (const button of page.querySelectorAll<HTMLElement>('td button')) button.click();
  await open('Events');
  await open('Files');
  assert.deepEqual(texts(page, '[aria-busy=true]'), ['Fetch', 'Fetch']);
  assert.equal(calls.length, 1);
  await open('Events');
  calls[0]?.reject(new Error('The link is cut.'));
  await settle();
  calls[1]?.resolve({ said: ['Pulled b.'] });
  await settle();
  assert.deepEqual(texts(page, '[role=alert]'), ['Cannot fetch a. The link is cut.']);
  assert.match(page.textContent, /Pulled b\./);
});
