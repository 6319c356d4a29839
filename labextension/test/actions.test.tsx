import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { Summary } from '../src/model';
import { actionsFor, BUTTONS } from '../src/views/actions';
import { Button } from '../src/views/controls';
import { press, settle, show } from './page';
import { summary } from './samples';

const run = async () => {};

function labels(changes: Partial<Summary>) {
  return actionsFor(summary(changes), { continue: run, pull: run, debug: run, stop: run }).map(({ label }) => label);
}

test('a job has the buttons that fit its state', () => {
  assert.deepEqual(labels({ status: 'Created' }), ['Stop']);
  assert.deepEqual(labels({}), ['Debug', 'Stop']);
  assert.deepEqual(labels({ is_held: true }), ['Continue', 'Debug', 'Stop']);
  assert.deepEqual(labels({ work: 'command' }), ['Stop']);
  for (const status of ['Complete', 'Failed', 'Stopped'] as const) assert.deepEqual(labels({ status }), ['Pull']);
});

test('a busy button ignores presses, and hands on a failure', async (t) => {
  let fail = (_: Error) => {};
  const [stop, onDone] = [t.mock.fn(() => new Promise((_, reject) => (fail = reject))), t.mock.fn()];
  const page = show(<Button action={{ ...BUTTONS.stop, run: stop }} onDone={onDone} />);
  await press(page, 'Stop');
  await press(page, 'Stop');
  assert.equal(stop.mock.callCount(), 1);
  fail(new Error('No such job.'));
  await settle();
  assert.deepEqual(onDone.mock.calls[0]?.arguments, [new Error('No such job.')]);
  await press(page, 'Stop');
  assert.equal(stop.mock.callCount(), 2);
});
