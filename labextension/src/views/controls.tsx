/** The small parts that all views share. */

import type { ComponentChildren } from 'preact';
import { useState } from 'preact/hooks';
import type { Status } from '../model';

const ICONS = {
  stop: 'M4 4h8v8H4z',
  play: 'M5 3l8 5-8 5z',
  pull: 'M8 2v8M4.5 7 8 10.5 11.5 7M3 13.5h10',
  rerun: 'M13 8a5 5 0 1 1-1.7-3.8M12 1.5v3.2H8.8',
  chart: 'M2.5 2.5v11h11M5 10l2.5-3.5 2.5 2L13.5 4',
  debug:
    'M5 7a3 3 0 0 1 6 0v3a3 3 0 0 1-6 0zM6 4.5 4.5 2.5M10 4.5l1.5-2M2 8.5h3M11 8.5h3M5.3 11.3 3 13.5M10.7 11.3 13 13.5',
  open: 'M9 2.5h4.5V7M13.5 2.5 8 8M6.5 3.5h-4v10h10v-4',
  delete: 'M3 4.5h10M6.5 4.5v-2h3v2M4.5 4.5l.5 9h6l.5-9',
  Created: 'M8 2.5a5.5 5.5 0 1 0 .01 0M8 5v3.3l2 1.2',
  Running: 'M8 2.5A5.5 5.5 0 1 1 2.5 8',
  Complete: 'M3 8.5 6.5 12 13 4.5',
  Failed: 'M4 4l8 8M12 4l-8 8',
  Stopped: 'M4.5 4.5h7v7h-7z',
};

export type IconName = keyof typeof ICONS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class="jt-icon" data-icon={name} viewBox="0 0 16 16" aria-hidden="true">
      <path d={ICONS[name]} />
    </svg>
  );
}

export function StatusText({ status }: { status: Status }) {
  return (
    <span class="jt-status">
      <Icon name={status} />
      {status}
    </span>
  );
}

export interface Action {
  label: string;
  icon?: IconName;
  /** What it does, for the tooltip. */
  hint: string;
  /** May give text for the user. */
  run(): Promise<unknown>;
}

interface ButtonProps {
  action: Action;
  isIconOnly?: boolean;
  /** For an action that was started before this button was drawn. */
  isBusy?: boolean;
  tabIndex?: number;
  onDone?(outcome: unknown): void;
}

/** Busy until the action is done. It stays focusable meanwhile, which a disabled button would not. */
export function Button({ action, isIconOnly, isBusy: wasStarted = false, tabIndex, onDone }: ButtonProps) {
  const [isPressed, setPressed] = useState(false);
  const isBusy = isPressed || wasStarted;
  const press = async () => {
    if (isBusy) return;
    setPressed(true);
    const outcome = await action.run().catch((error: unknown) => error);
    setPressed(false);
    onDone?.(outcome);
  };
  return (
    <button
      type="button"
      class="jt-button"
      title={action.hint}
      aria-label={action.label}
      aria-busy={isBusy}
      tabIndex={tabIndex}
      onClick={press}
    >
      {action.icon && <Icon name={isBusy ? 'Running' : action.icon} />}
      {!isIconOnly && action.label}
    </button>
  );
}

/** For after a button that has gone with its action, or has opened a dialog: the focus must not fall to the page. */
export function keepFocus(fallback: () => HTMLElement | null | undefined): void {
  const started = Date.now();
  const look = () => {
    if (document.activeElement === document.body) fallback()?.focus({ preventScroll: true });
    else if (Date.now() - started < 3000) window.setTimeout(look, 50);
  };
  window.setTimeout(look, 50);
}

export function Hint({ children, isTrouble }: { children: ComponentChildren; isTrouble?: boolean }) {
  return (
    <p class={isTrouble ? 'jt-hint jt-trouble' : 'jt-hint'} role={isTrouble ? 'alert' : undefined}>
      {children}
    </p>
  );
}

export function Bar({ share, label }: { share: number; label: string }) {
  return <progress class="jt-bar" value={share} aria-label={label} />;
}

/** Arrow keys, Home and End move the focus among the elements that `selector` finds. */
export function moveFocus(
  event: KeyboardEvent,
  selector: string,
  keys: [back: string, on: string],
): HTMLElement | undefined {
  const items = [...(event.currentTarget as HTMLElement).querySelectorAll<HTMLElement>(selector)];
  const at = items.findIndex((item) => (item.closest('li') ?? item).contains(event.target as Node));
  const next = items[{ [keys[0]]: at - 1, [keys[1]]: at + 1, Home: 0, End: items.length - 1 }[event.key] ?? -1];
  if (next) {
    event.preventDefault();
    next.focus();
  }
  return next;
}
