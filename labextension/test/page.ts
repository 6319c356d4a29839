/** A page without a browser, for rendering components. It has no layout, so the browser's tests check scrolling. */

import { parseHTML } from 'linkedom';
import { type ComponentChild, render } from 'preact';
import { act } from 'preact/test-utils';

Object.assign(globalThis, { window: globalThis, document: parseHTML('<html><body></body></html>').document });

export function show(component: ComponentChild, into = document.createElement('div')): HTMLDivElement {
  act(() => render(component, into));
  return into;
}

export function texts(within: Element, selector: string): string[] {
  return [...within.querySelectorAll(selector)].map((each) => each.textContent);
}

/** Lets promises that are already settled run, and renders what they have changed. */
export function settle(): Promise<void> {
  return act(() => new Promise<void>((resolve) => setImmediate(resolve)));
}

export async function press(within: Element, label: string): Promise<void> {
  const button = [...within.querySelectorAll('button')].find((each) => each.textContent === label);
  if (!button) throw new Error(`There is no button "${label}" in: ${within.textContent}`);
  button.click();
  await settle();
}
