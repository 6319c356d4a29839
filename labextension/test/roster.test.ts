import assert from 'node:assert/strict';
import { type TestContext, test } from 'node:test';
import type { Api } from '../src/lab/api';
import { Roster } from '../src/lab/roster';
import type { Listing, Summary } from '../src/model';
import { summary } from './samples';

/** A roster whose requests the test answers, in any order. */
function rosterFor(t: TestContext) {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  const waiting: ((listing: Listing) => void)[] = [];
  const roster = new Roster({ jobs: () => new Promise((resolve) => waiting.push(resolve)) } as Api);
  const ended: string[] = [];
  roster.ended.connect((_, job) => ended.push(job.id));
  const settle = () => new Promise((resolve) => setImmediate(resolve));
  const request = async ({ isPoll = false } = {}) => {
    if (!isPoll) void roster.refresh();
    await settle();
    t.mock.timers.tick(isPoll ? 2000 : 1);
    await settle();
    const answer = waiting.pop() ?? assert.fail('The roster has asked nothing.');
    return (...jobs: Summary[]) => {
      answer({ jobs, warm: [], sessions: [] });
      return settle();
    };
  };
  return { roster, ended, request };
}

const running = (id: string) => summary({ id });
const complete = (id: string) => summary({ id, status: 'Complete' });

test('the end of a job is told once, and not for those that ended before the page was opened', async (t) => {
  const { ended, request } = rosterFor(t);
  await (await request())(complete('old'), running('long'));
  await (await request())(complete('old'), complete('long'), complete('quick'));
  await (await request())(complete('old'), complete('long'), complete('quick'));
  assert.deepEqual(ended, ['long', 'quick']);
});

test("a sweep's end is told once, with this sweep's trials and not those of an earlier one of its name", async (t) => {
  const { roster, ended, request } = rosterFor(t);
  roster.sweepEnded.connect((_, trials) => ended.push(trials.map((job) => job.id).join('+')));
  const trial = (id: number, status: Summary['status']) =>
    summary({ id: `${id}`, created_s: id, sweep: 'grid', status });
  await (await request())(trial(1, 'Complete'));
  await (await request())(trial(3, 'Created'), trial(2, 'Complete'), trial(1, 'Complete'));
  assert.deepEqual(ended, []);
  await (await request())(trial(3, 'Failed'), trial(2, 'Complete'), trial(1, 'Complete'));
  await (await request())(trial(3, 'Failed'), trial(2, 'Complete'), trial(1, 'Complete'));
  assert.deepEqual(ended, ['2+3']);
});

test('an answer that has been overtaken is dropped', async (t) => {
  const { roster, request } = rosterFor(t);
  await (await request())();
  const [first, second] = [await request({ isPoll: true }), await request()];
  await second(complete('job'));
  await first(running('job'));
  assert.deepEqual(roster.jobs, [complete('job')]);
});
