import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Ansi, Hits, stylesAfter } from '../src/views/ansi';
import { show, texts } from './page';

test("a job's text never becomes markup or a link", () => {
  const text = '<img src=x> \x1b[31m<b>loss</b>\x1b[0m \x1b]8;;file:///notes\x07notes\x1b]8;;\x07';
  const page = show(<Ansi text={text} />);
  assert.equal(page.textContent, '<img src=x> <b>loss</b> notes');
  assert.equal(page.querySelector('img, b, a'), null);
});

test('named colours follow the theme, and numbered ones are those of xterm', () => {
  const colours = ['31', '91', '38;5;208', '38;5;244', '38;2;1;2;3'].map((code) => {
    const run = show(<Ansi text={`\x1b[${code}mx`} />).querySelector<HTMLElement>('span span');
    return run?.style.color.replaceAll(' ', '');
  });
  const red = 'var(--jt-ansi-red)';
  assert.deepEqual(colours, [red, red, 'rgb(255,135,0)', 'rgb(128,128,128)', 'rgb(1,2,3)']);
});

test('styles since the last reset carry over to the next line', () => {
  assert.equal(stylesAfter('\x1b[31ma\x1b[0m\x1b[1m\x1b[32mb'), '\x1b[1m\x1b[32m');
  assert.equal(stylesAfter('\x1b[31ma\x1b[m'), '');
});

test('a search is plain text, and ignores case and colours', () => {
  const page = show(<Hits text={'\x1b[31mF(\x1b[0mx).y f(x)zy f(x).y'} search="f(x).y" />);
  assert.deepEqual(texts(page, 'mark'), ['F(x).y', 'f(x).y']);
});
