/** The widget's Python side, which answers only while no cell runs. */

import type { AnyModel } from '@anywidget/types';
import { useEffect, useState } from 'preact/hooks';

interface Reply<T> {
  ticket: number;
  value: T;
  error?: string;
  /** The notes and warnings that a cell would have shown. */
  said: string[];
}

export function ask<T>(model: AnyModel, action: string, ...given: string[]): Promise<Reply<T>> {
  const ticket = Math.random();
  return new Promise((resolve, reject) => {
    const hear = (reply: Reply<T>) => {
      if (reply.ticket !== ticket) return;
      model.off('msg:custom', hear);
      reply.error ? reject(new Error(reply.error)) : resolve(reply);
    };
    model.on('msg:custom', hear);
    try {
      model.send({ ticket, action, arguments: given });
    } catch {
      reject(new Error("This widget's kernel is gone. The `%train` commands, such as `%train pull`, still work."));
    }
  });
}

export function useFacts<T>(model: AnyModel): T {
  const [facts, setFacts] = useState<T>(model.get('facts'));
  useEffect(() => {
    const update = () => setFacts(model.get('facts'));
    model.on('change:facts', update);
    update();
    return () => model.off('change:facts', update);
  }, [model]);
  return facts;
}
