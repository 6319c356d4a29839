import type { RefObject } from 'preact';
import { useEffect, useState } from 'preact/hooks';
import { messageOf } from '../format';

export interface Polled<T> {
  value?: T;
  trouble?: string;
}

const LOOK_MS = 250;

/**
 * Calls `ask` now and whenever it changes, and then `pause(answer)` ms after each answer; null ends that.
 * It rests while `element` is out of sight, and keeps the last answer through trouble.
 */
export function usePolling<T>(
  ask: () => Promise<T>,
  pause: (answer: T) => number | null,
  element: RefObject<HTMLElement | null>,
): Polled<T> {
  const [polled, setPolled] = useState<Polled<T>>({});
  useEffect(() => {
    let timer = 0;
    let isWanted = true;
    const later = (ms: number | null) => {
      if (isWanted && ms !== null)
        timer = window.setTimeout(() => (isInSight(element.current) ? poll() : later(LOOK_MS)), ms);
    };
    const poll = async () => {
      try {
        const value = await ask();
        if (isWanted) setPolled({ value });
        later(pause(value));
      } catch (error) {
        if (isWanted) setPolled(({ value }) => ({ value, trouble: messageOf(error) }));
        later(3000);
      }
    };
    void poll();
    return () => {
      isWanted = false;
      window.clearTimeout(timer);
    };
  }, [ask]);
  return polled;
}

function isInSight(element: HTMLElement | null): boolean {
  const box = element?.getBoundingClientRect();
  return !document.hidden && !!box?.width && box.bottom > 0 && box.top < window.innerHeight;
}
