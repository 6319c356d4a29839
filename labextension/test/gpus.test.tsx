import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { Machine, Place } from '../src/model';
import { Gpus } from '../src/views/gpus';
import { press, show, texts } from './page';

function node(name: string, gpus_total: number | null, gpus_free: number | null): Machine {
  const about = { address: '', role: '', status: 'Ready', gpu_model: '', pools: [], devices: [] };
  return { name, ...about, gpus_total, gpus_free, gpus_allocated: null };
}

function place(nodes: Machine[]): Place {
  const counts = { gpus_total: null, gpus_allocated: null, gpus_free: null };
  return { place: 'cluster', nodes, ...counts, quotas: [], own_use: null, notes: [] };
}

test('the sidebar has the freest node first, and never shows an unknown count as zero', () => {
  const nodes = [node('cpu', 0, 0), node('hidden', null, null), node('a', 8, null), node('b', 4, 3)];
  const page = show(<Gpus place={place(nodes)} isNarrow />);
  const shown = ['b', '3 of 4 free', 'a', '8 GPUs, free unknown', 'hidden', 'unknown'];
  assert.deepEqual(texts(page, '.jt-node .jt-row span'), shown);
});

test('a large cluster shows all of its nodes on request', async () => {
  const page = show(<Gpus place={place(Array.from({ length: 30 }, (_, i) => node(`n${i}`, 8, 8)))} />);
  assert.equal(texts(page, 'tbody tr').length, 12);
  await press(page, 'Show all 30 nodes');
  assert.equal(texts(page, 'tbody tr').length, 30);
});
