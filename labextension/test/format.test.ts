import assert from 'node:assert/strict';
import { test } from 'node:test';
import { bytes, count, memorySize, reason, short, span } from '../src/format';

test('a span has its two largest units, and a clock that is behind gives none below zero', () => {
  const spans = [-5, 59.9, 60, 3599, 3660, 90_000].map(span);
  assert.deepEqual(spans, ['0s', '59s', '1m 0s', '59m 59s', '1h 1m', '1d 1h']);
});

test('sizes have a decimal only below ten, and end at TiB', () => {
  const sizes = [0, 1023, 1536, 10 * 2 ** 20, 2 ** 50].map(memorySize);
  assert.deepEqual(sizes, ['0 B', '1023 B', '1.5 KiB', '10 MiB', '1024 TiB']);
  assert.deepEqual([999, 1000, 1_850_000].map(bytes), ['999 B', '1.0 kB', '1.9 MB']);
});

test('numbers are short', () => {
  const numbers = [0, 0.12345, -2.5, 1234, 25_000, 0.00001234, 3e12].map((value) => short(value));
  assert.deepEqual(numbers, ['0', '0.123', '-2.5', '1,230', '25K', '1.23e-5', '3e+12']);
});

test('neighbouring ticks of an axis never read the same', () => {
  for (const first of [0.99991, 1_000_000, 1.0001e-7, -5000.01]) {
    const step = Math.abs(first) / 1e5;
    const labels = [0, 1, 2].map((i) => short(first + i * step, step));
    assert.equal(new Set(labels).size, 3, String(labels));
  }
});

test('nouns follow their count', () => {
  assert.deepEqual([count(1, 'run'), count(0, 'run'), count(1200, 'match')], ['1 run', '0 runs', '1,200 matches']);
});

test("a reason loses a terminal's bar", () => {
  assert.equal(reason('Sending ▕██  ▏ 50%'), 'Sending 50%');
});
