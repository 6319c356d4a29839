import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { JobRef, RunValues, Summary } from '../src/model';
import { candidatesOf, shownAmong } from '../src/table/columns';
import { type Dates, filtered } from '../src/table/filter';
import { type Row, Rows, rowOf } from '../src/table/rows';
import { AT_FIRST, type TableState } from '../src/table/state';
import { RunsTable } from '../src/table/table';
import { Changes } from '../src/views/difference';
import { press, show, texts } from './page';
import { summary } from './samples';

// Clocks there go forward on 2030-03-31, so that day has 23 hours.
process.env.TZ = 'Europe/Berlin';

function valuesOf({ name, id }: JobRef, values: Partial<RunValues> = {}): RunValues {
  return { name, id, status: 'Complete', code: 'c0de00', params: {}, metrics: {}, results: {}, ...values };
}

function row(name: string, values: Partial<RunValues> = {}, changes: Partial<Summary> = {}): Row {
  const job = summary({ name, id: name, status: 'Complete', ...changes });
  return rowOf(job, valuesOf(job, values));
}

const RUNS = [
  row('a', { params: { 'config.lr': 0.001, net: 'ResNet' }, metrics: { loss: 0.2 } }, { notebook: 'vision.ipynb' }),
  row('b', { params: { 'config.lr': 0.01, net: 'ResNet' }, metrics: { loss: 'nan' } }, { status: 'Failed' }),
  row('c', { params: { net: 'vit', amp: true }, metrics: { loss: 1 / 3 }, results: { gain: -2 } }),
];

test('all words must fit, in any order and case, and may compare values', () => {
  const wanted = {
    '': 'abc',
    'vision RESNET': 'a',
    'resnet -failed': 'a',
    'resnet vit': '',
    'lr=1e-3': 'a',
    'lr != 0.001': 'b',
    'loss<0.3': 'a',
    'loss > 0': 'ac',
    'loss=0.33333': 'c',
    'loss=nan': 'b',
    'lr<': 'ab',
    'gain<=-2': 'c',
    'amp=True': 'c',
    'net=res': '',
    'status=failed': 'b',
    '2030-01-01 c0de': 'abc',
    'date>2030-01-01': '',
    'constructor= - (': '',
  };
  for (const [text, names] of Object.entries(wanted)) {
    const found = filtered(RUNS, text, AT_FIRST.dates).map(({ job }) => job.name);
    assert.equal(found.join(''), names, text);
  }
});

test("days begin at the browser's midnight, and both ends of a range count", () => {
  const times = ['03-25T23:59', '03-30T23:59', '03-31T00:00', '03-31T23:59', '04-01T00:00'];
  const rows = times.map((time, i) => row(`${i}`, {}, { created_s: Date.parse(`2030-${time}`) / 1000 }));
  const within = (period: Dates['period'], from = '', to = '') =>
    filtered(rows, '', { period, from, to }, new Date('2030-04-01T08:00'))
      .map(({ job }) => job.name)
      .join('');
  assert.deepEqual(
    [within('Today'), within('Yesterday'), within('Last 24 hours'), within('Last 7 days')],
    ['4', '23', '34', '1234'],
  );
  assert.deepEqual([within('Between', '2030-03-30', '2030-03-31'), within('Between', '', '2030-03-30')], ['123', '01']);
});

test('columns go to what tells the rows apart, and to what the user has chosen or sorts by', () => {
  const fixed = Object.fromEntries(Array.from({ length: 50 }, (_, i) => [`fixed${i}`, i]));
  const rows = [1, 2].map((lr) => row(`${lr}`, { params: { ...fixed, lr }, metrics: { loss: 0 }, results: { lr } }));
  const shown = (choices = {}, key = AT_FIRST.order.key) =>
    shownAmong(candidatesOf(rows), rows.length, choices, key).map(({ column }) => column[1]);
  assert.deepEqual(shown(), ['loss', 'lr']);
  assert.deepEqual(shown({ 'metrics,loss': false, 'params,fixed9': true }), ['lr', 'fixed9']);
  assert.deepEqual(shown({}, ['params', 'fixed3']), ['loss', 'lr', 'fixed3']);
});

test('values are asked for once, and again only while a job runs, when it ends, or after trouble', async () => {
  const asked: string[] = [];
  let isDown = true;
  const rows = new Rows(async (jobs) => {
    if (isDown) throw new Error('No answer.');
    asked.push(jobs.map((job) => job.id).join(''));
    return jobs.map((job) => valuesOf(job, { metrics: { round: asked.length } }));
  });
  const update = (...statuses: Summary['status'][]) =>
    rows.update(statuses.map((status, i) => summary({ id: `${i}`, status })));
  await update('Complete', 'Running', 'Created');
  assert.deepEqual([rows.all?.length, rows.unread, rows.trouble], [3, 3, 'No answer.']);
  isDown = false;
  await update('Complete', 'Running', 'Created');
  await update('Complete', 'Running', 'Created');
  await update('Complete', 'Failed', 'Created');
  const settled = rows.all;
  await update('Complete', 'Failed', 'Created');
  assert.deepEqual([asked, rows.unread, rows.trouble], [['012', '1', '1'], 0, '']);
  assert.equal(rows.all, settled);
  assert.deepEqual(
    settled?.map(({ metrics }) => metrics.round),
    [1, 3, 1],
  );
});

test('of 2,000 runs only a screenful is drawn, and all are sorted', async () => {
  const all = Array.from({ length: 2000 }, (_, i) => row(`run-${i}`, { metrics: { loss: Math.abs(i - 1500) } }));
  const [page, act] = [document.createElement('div'), async () => ''];
  const actions = { open: act, pull: act, rerun: act, delete: act };
  const draw = (state: TableState) => {
    const onChange = (changes: Partial<TableState>) => draw({ ...state, ...changes });
    show(<RunsTable {...{ all, state, actions, onChange }} unread={0} trouble="" onPoint={act} />, page);
  };
  draw({ ...AT_FIRST, text: '-run-1501' });
  await press(page, 'loss');
  const names = texts(page, 'tbody th');
  assert.deepEqual([names.slice(0, 3), names.length < 60], [['run-1500', 'run-1499', 'run-1498'], true]);
  assert.deepEqual(texts(page, '[role=status]'), ['1,999 of 2,000 runs']);
});

test('a line of code is marked by its first character alone, and unrecorded code is never called the same', () => {
  const draw = (lines: string[], unrecorded: string[] = []) => {
    const code = lines.length ? [{ part: 'the cell', lines }] : [];
    return show(<Changes from="a" to="b" difference={{ inputs: [], options: [], code, unrecorded }} />);
  };
  const page = draw(['@@ -7,2 +8,2 @@', ' -x', '---y', '+@@ -1 +1']);
  assert.deepEqual(texts(page, 'pre > span'), ['⋯ line 8', ' -x']);
  assert.deepEqual([texts(page, 'pre > del'), texts(page, 'pre > ins')], [['---y'], ['+@@ -1 +1']]);
  assert.match(draw([]).textContent, /are the same/);
  assert.doesNotMatch(draw([], ['a']).textContent, /are the same/);
});
