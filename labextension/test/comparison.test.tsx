import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { Chart, Run, Small } from '../src/model';
import { Charts } from '../src/views/chart';
import { Runs } from '../src/views/comparison';
import { press, show, texts } from './page';
import { summary } from './samples';

function table(losses: Record<string, Small | undefined>) {
  const runs = Object.entries(losses).map(
    ([name, loss]): Run => ({
      ...summary({ name, id: name }),
      code: 'abc123',
      code_differences: [],
      params: {},
      metrics: loss === undefined ? {} : { loss },
      results: {},
    }),
  );
  return show(
    <Runs
      title="grid"
      comparison={{ runs, code_note: '', columns: [['metrics', 'loss']], charts: [], hints: [] }}
      pull={async () => ''}
    />,
  );
}

test('in either order, numbers come before texts and missing values come last', async () => {
  const page = table({ a: undefined, b: 'nan', c: 10, d: 0.123456789, e: 9 });
  await press(page, 'loss');
  assert.deepEqual(texts(page, '.jt-value'), ['0.12346', '9', '10', 'nan', '–']);
  await press(page, 'loss');
  assert.deepEqual(texts(page, '.jt-value'), ['10', '9', '0.12346', 'nan', '–']);
});

test('trials sort by their number', async () => {
  const page = table({ t10: 1, t2: 1, t1: 1 });
  await press(page, 'name');
  assert.deepEqual(texts(page, 'tbody th'), ['t1', 't2', 't10']);
});

function chart(name: string, ...values: number[]): Chart {
  return { name, lines: [{ name: '', points: values.map((y, x) => [x, y]), last: String(values.at(-1)) }] };
}

test('every point lies within its chart, also if the curve is flat or has one point', () => {
  for (const values of [[0, 0], [5, 5], [-3, -3], [7], [1e-9, 3e-9], [-1e6, 1e6]]) {
    const page = show(<Charts charts={[chart('loss', ...values)]} formatX={String} />);
    const points = page.querySelector('polyline')?.getAttribute('points')?.split(' ') ?? [];
    assert.equal(points.length, values.length);
    for (const [x = NaN, y = NaN] of points.map((point) => point.split(',').map(Number))) {
      assert.ok(x >= 0 && x <= 280 && y >= 0 && y <= 120, `${values}: ${points}`);
    }
  }
});

test('curves come before what was reported once', () => {
  const page = show(<Charts charts={[chart('total', 9), chart('loss', 2, 1)]} formatX={String} />);
  assert.deepEqual(texts(page, 'figcaption'), ['loss', 'total']);
});
