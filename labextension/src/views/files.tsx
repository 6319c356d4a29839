/** The files that a remote job has written. Listing them costs a scan on its node, so they are never polled. */

import { useEffect, useRef, useState } from 'preact/hooks';
import { bytes, count, messageOf } from '../format';
import type { Fetched, FilePage } from '../model';
import { Button, Hint, keepFocus } from './controls';

export interface FileSource {
  list(search: string): Promise<FilePage>;
  fetch(path: string): Promise<Fetched>;
}

export interface Fetches {
  /** The paths that are being fetched, or wait for their turn. */
  pending: string[];
  /** What the latest fetches have said, and why any has failed. */
  notices: { text: string; isTrouble: boolean }[];
  /** How many have ended. */
  ended: number;
  start(source: FileSource, path: string): Promise<void>;
}

/** Runs one task at a time. A browser has only six connections to a server, and Jupyter needs some too. */
function useQueue(): (task: () => Promise<void>) => Promise<void> {
  const last = useRef(Promise.resolve());
  return (task) => (last.current = last.current.then(task));
}

/** The card keeps these, as a fetch goes on while another pane is open. */
export function useFetches(): Fetches {
  const [state, setState] = useState<Omit<Fetches, 'start'>>({ pending: [], notices: [], ended: 0 });
  const inTurn = useQueue();
  const start = (source: FileSource, path: string) => {
    setState((old) => ({ ...old, pending: [...old.pending, path], notices: old.pending.length ? old.notices : [] }));
    return inTurn(async () => {
      const added = await source.fetch(path).then(
        ({ said }) => said.map((text) => ({ text, isTrouble: text.startsWith('Warning:') })),
        (error: unknown) => [{ text: `Cannot fetch ${path}. ${messageOf(error)}`, isTrouble: true }],
      );
      setState(({ pending, notices, ended }) => ({
        pending: pending.filter((each) => each !== path),
        notices: [...notices.filter(({ isTrouble }) => isTrouble), ...added],
        ended: ended + 1,
      }));
    });
  };
  return { ...state, start };
}

interface Props {
  source: FileSource;
  fetches: Fetches;
  /** The list is read again when any of these changes. */
  changes: unknown[];
}

export function Files({ source, fetches, changes }: Props) {
  const [query, setQuery] = useState({ search: '' });
  const [listed, setListed] = useState<{ page?: FilePage; trouble?: string; isBusy?: boolean }>({ isBusy: true });
  const [input, box, inTurn] = [useRef<HTMLInputElement>(null), useRef<HTMLDivElement>(null), useQueue()];
  useEffect(() => {
    let isWanted = true;
    setListed(({ page }) => ({ page, isBusy: true }));
    void inTurn(async () => {
      if (!isWanted) return;
      const answer = await source.list(query.search).then(
        (page) => ({ page }),
        (error: unknown) => ({ trouble: messageOf(error) }),
      );
      if (isWanted) setListed(answer);
    });
    return () => {
      isWanted = false;
    };
  }, [source, query, fetches.ended, ...changes]);
  useEffect(() => {
    if (fetches.ended) keepFocus(() => box.current);
  }, [fetches.ended]);
  const refresh = async () => setQuery({ search: input.current?.value ?? '' });
  const { page, trouble, isBusy } = listed;
  const more = page ? page.total - page.files.length : 0;
  const summary = page && count(page.total, 'file') + (more ? `, ${more.toLocaleString('en')} of them not shown` : '');
  return (
    <div ref={box} class="jt-files" tabIndex={-1}>
      <div class="jt-row">
        <input
          ref={input}
          type="search"
          aria-label="Search the files"
          placeholder="Search (Enter)"
          onKeyDown={(event) => event.key === 'Enter' && refresh()}
        />
        <span class="jt-dim jt-fill" role="status">
          {isBusy ? 'Listing…' : summary}
        </span>
        <Button action={{ label: 'Refresh', hint: 'List the files again', run: refresh }} />
      </div>
      {trouble && <Hint isTrouble>{trouble}</Hint>}
      <table class="jt-table">
        <tbody>
          {page?.files.map(({ path, bytes: size, is_here }) => (
            <tr key={path}>
              <td class="jt-wide">{path}</td>
              <td class="jt-dim">{bytes(size)}</td>
              <td>
                {is_here ? (
                  <span class="jt-dim">Here</span>
                ) : (
                  <Button
                    isBusy={fetches.pending.includes(path)}
                    action={{
                      label: 'Fetch',
                      icon: 'pull',
                      hint: `Bring ${path} into the project`,
                      run: () => fetches.start(source, path),
                    }}
                  />
                )}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
