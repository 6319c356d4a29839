/** Takes the answer to a job's prompt. The cell has a box of its own for that, but a reload takes it away. */

import { useEffect, useRef, useState } from 'preact/hooks';
import { messageOf } from '../format';
import type { Question } from '../model';
import { Hint } from './controls';

export type Answer = (ticket: string, text: string) => Promise<void>;

export function Prompt({ question, answer }: { question: Question; answer: Answer }) {
  const [text, setText] = useState('');
  const [trouble, setTrouble] = useState('');
  const input = useRef<HTMLInputElement>(null);
  // The last question's box has taken the focus with it.
  useEffect(() => {
    if (document.activeElement === document.body) input.current?.focus({ preventScroll: true });
  }, []);
  const send = () => {
    setText('');
    setTrouble('');
    answer(question.ticket, text).catch((error: unknown) => setTrouble(messageOf(error)));
  };
  return (
    <div class="jt-question">
      <label>
        <code>{question.text || 'Input:'}</code>
        <input
          {...(question.is_password ? { type: 'password' } : { type: 'text' })}
          ref={input}
          onKeyDown={(event) => event.key === 'Enter' && !event.isComposing && send()}
          autocomplete="off"
          value={text}
          onInput={(event) => setText(event.currentTarget.value)}
        />
      </label>
      <button type="button" class="jt-button" onClick={send}>
        Answer
      </button>
      {question.is_password && (
        <Hint>This is stored nowhere. Only a cell that is waiting for the job gets it back.</Hint>
      )}
      {trouble && <Hint isTrouble>{trouble}</Hint>}
    </div>
  );
}
