/**
 * The table itself, with only the rows in sight drawn.
 *
 * JupyterLab's own `Table` draws all rows and has no keys, and Lumino's `DataGrid` is a canvas without buttons.
 */

import { useEffect, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { dateText, reason, span } from '../format';
import { hasEnded, type Summary } from '../model';
import { BUTTONS } from '../views/actions';
import { cellOf, Heading, type Order, PartHeadings, Value } from '../views/cells';
import { lineColour } from '../views/chart';
import { Button, keepFocus, StatusText } from '../views/controls';
import type { Candidate } from './columns';
import type { Row } from './rows';

/** Each may give text for the user. */
export interface RowActions {
  open(job: Summary): Promise<unknown>;
  pull(job: Summary): Promise<unknown>;
  rerun(job: Summary): Promise<unknown>;
  delete(...jobs: Summary[]): Promise<unknown>;
}

interface Props {
  rows: Row[];
  columns: Candidate[];
  order: Order;
  ticked: string[];
  actions: RowActions;
  onSort(order: Order): void;
  onTick(ids: string[], isOn: boolean): void;
  onPoint(name?: string): void;
  onDone(outcome: unknown): void;
}

const [ROW_PX, HEAD_PX, SPARE_ROWS] = [26, 46, 5];
const FACTS = ['name', 'date', 'notebook', 'status', 'duration', 'code'] as const;

export function Grid({ rows, columns, order, ticked, actions, onSort, onTick, onPoint, onDone }: Props) {
  const [box, table] = [useRef<HTMLDivElement>(null), useRef<HTMLTableElement>(null)];
  const [top, setTop] = useState(0);
  const [currentId, setCurrentId] = useState<string>();
  // When the current row is deleted or filtered out, the one in its place takes over.
  const current = useRef(0);
  const found = rows.findIndex((row) => row.job.id === currentId);
  current.current = found >= 0 ? found : Math.max(0, Math.min(current.current, rows.length - 1));
  const colours = new Map(ticked.map((id, index) => [id, index]));
  const ticks = rows.filter((row) => colours.has(row.job.id)).length;
  const inSight = Math.ceil((window.innerHeight || 1000) / ROW_PX);
  const first = Math.max(0, Math.min(Math.floor(top / ROW_PX), rows.length - inSight) - SPARE_ROWS);
  const drawn = rows.slice(first, first + inSight + 2 * SPARE_ROWS);

  useEffect(() => {
    if (box.current) box.current.scrollTop = 0;
    current.current = 0;
    setCurrentId(undefined);
  }, [order]);
  // A tab that has been hidden may have lost its place without an event.
  useLayoutEffect(() => setTop(box.current?.scrollTop ?? 0));

  const reveal = (index: number) => {
    const view = box.current;
    if (!view) return;
    const lowest = (index + 1) * ROW_PX + HEAD_PX - view.clientHeight;
    view.scrollTop = Math.min(index * ROW_PX, Math.max(view.scrollTop, lowest));
  };
  // The first tick opens the curves, which may cover its row.
  useEffect(() => {
    if (ticked.length) reveal(current.current);
  }, [ticked.length > 0]);
  const tickUpTo = (index: number, from: number, isOn: boolean) =>
    onTick(
      rows.slice(Math.min(from, index), Math.max(from, index) + 1).map((row) => row.job.id),
      isOn,
    );
  const finish = (outcome: unknown) => {
    onDone(outcome);
    keepFocus(() => table.current);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const [at, last, job] = [current.current, rows.length - 1, rows[current.current]?.job];
    const page = Math.max(1, Math.floor(((box.current?.clientHeight ?? 0) - HEAD_PX) / ROW_PX));
    const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -last, End: last }[event.key];
    if (!job || event.ctrlKey || event.metaKey || event.altKey) return;
    if (step !== undefined) {
      const next = Math.max(0, Math.min(last, at + step));
      onPoint(rows[next]?.job.name);
      if (event.shiftKey) tickUpTo(next, at, true);
      setCurrentId(rows[next]?.job.id);
      reveal(next);
      table.current?.focus({ preventScroll: true });
    } else if (event.target !== table.current) return;
    else if (event.key === ' ') onTick([job.id], !colours.has(job.id));
    else if (event.key === 'Enter') void actions.open(job).catch(finish);
    else if (event.key === 'Delete') void actions.delete(job).then(finish, finish);
    else return;
    event.preventDefault();
  };

  const longest = (name: 'name' | 'notebook') => rows.reduce((most, row) => Math.max(most, row.run[name].length), 0);
  const facts = {
    name: longest('name'),
    date: 14,
    notebook: longest('notebook') - 2,
    status: 10,
    duration: 7,
    code: 6,
  };
  const widths = [
    ...FACTS.map((name) => widthOf(name, facts[name])),
    ...columns.map(({ column, width }) => widthOf(column[1], width)),
  ];
  const currentRow = rows[current.current];
  return (
    <div
      ref={box}
      class="jt-grid"
      style={{ '--jt-row': `${ROW_PX}px`, '--jt-head': `${HEAD_PX}px` }}
      onScroll={(event) => setTop(event.currentTarget.scrollTop)}
    >
      <table
        ref={table}
        // biome-ignore lint/a11y/noNoninteractiveElementToInteractiveRole: ARIA's own examples of a grid are tables.
        role="grid"
        tabIndex={0}
        aria-label="Runs"
        aria-description="The arrow keys move, Space ticks a run, Enter opens it, and Tab reaches its buttons."
        aria-multiselectable
        aria-rowcount={rows.length + 2}
        aria-activedescendant={currentRow && `jt-run-${currentRow.job.id}`}
        style={{ minWidth: `calc(${widths.reduce((a, b) => a + b)}ch + 112px)` }}
        onKeyDown={onKeyDown}
      >
        <colgroup>
          <col style={{ width: '28px' }} />
          {widths.map((width, i) => (
            <col key={i} style={{ width: `${width}ch` }} />
          ))}
          <col />
          <col style={{ width: '84px' }} />
        </colgroup>
        <thead>
          <tr class="jt-parts">
            <td colSpan={FACTS.length + 1} />
            <PartHeadings columns={columns.map((each) => each.column)} />
            <td colSpan={2} />
          </tr>
          <tr>
            <td>
              <input
                type="checkbox"
                aria-label="Tick all"
                checked={ticks > 0 && ticks === rows.length}
                indeterminate={ticks > 0 && ticks < rows.length}
                onChange={() => tickUpTo(0, rows.length, !ticks)}
              />
            </td>
            {[...FACTS.map((name): Order['key'] => ['run', name]), ...columns.map((each) => each.column)].map((key) => (
              <Heading key={String(key)} column={key} order={order} onSort={onSort} />
            ))}
            <td />
            <td />
          </tr>
        </thead>
        <tbody onPointerLeave={() => onPoint()}>
          <Gap rows={first} />
          {drawn.map((row, i) => (
            <GridRow
              key={row.job.id}
              row={row}
              index={first + i}
              columns={columns}
              colour={colours.get(row.job.id)}
              isCurrent={row === currentRow}
              actions={actions}
              onPoint={onPoint}
              onDone={finish}
              onPick={() => setCurrentId(row.job.id)}
              onTick={(isOn, isRange) => {
                tickUpTo(first + i, isRange ? current.current : first + i, isOn);
                table.current?.focus({ preventScroll: true });
              }}
            />
          ))}
          <Gap rows={rows.length - first - drawn.length} />
        </tbody>
      </table>
    </div>
  );
}

/** In characters, with room for the padding and the arrow that shows the order. */
function widthOf(heading: string, longest: number): number {
  return Math.min(30, Math.max(4, heading.length + 1, longest)) + 2;
}

function Gap({ rows }: { rows: number }) {
  return <tr class="jt-gap" aria-hidden style={{ height: `${rows * ROW_PX}px` }} />;
}

interface RowProps extends Pick<Props, 'columns' | 'actions' | 'onPoint' | 'onDone'> {
  row: Row;
  index: number;
  /** That of its curves, if it is ticked. */
  colour?: number;
  isCurrent: boolean;
  onPick(): void;
  onTick(isOn: boolean, isRange: boolean): void;
}

function GridRow({ row, index, columns, colour, isCurrent, actions, onPoint, onDone, onPick, onTick }: RowProps) {
  const { job, run } = row;
  const isTicked = colour !== undefined;
  const buttons = hasEnded(job) ? (['pull', 'rerun', 'delete'] as const) : (['delete'] as const);
  return (
    <tr
      id={`jt-run-${job.id}`}
      aria-rowindex={index + 3}
      aria-selected={isTicked}
      aria-current={isCurrent}
      style={isTicked ? lineColour(colour) : undefined}
      onPointerEnter={() => onPoint(job.name)}
      onClick={onPick}
    >
      <td>
        <input
          type="checkbox"
          tabIndex={-1}
          aria-label={`Tick ${job.name}`}
          checked={isTicked}
          onClick={(event) => onTick(!isTicked, event.shiftKey)}
        />
      </td>
      <th scope="row">
        <button type="button" tabIndex={-1} title={`Open ${job.name}`} onClick={() => actions.open(job).catch(onDone)}>
          {job.name}
        </button>
      </th>
      <td>{dateText(run.date)}</td>
      <td title={job.notebook}>{job.notebook}</td>
      <td title={reason(job.reason)}>
        <StatusText status={job.status} />
      </td>
      <td>{job.status === 'Created' && job.sweep ? '–' : span(run.duration)}</td>
      <td class="jt-dim" title="Runs with the same code have the same label">
        <code>{run.code}</code>
      </td>
      {columns.map(({ column }) => (
        <Value key={String(column)} value={cellOf(row, column)} />
      ))}
      <td />
      <td class="jt-row-actions">
        {buttons.map((name) => (
          <Button
            key={name}
            action={{ ...BUTTONS[name], run: () => actions[name](job) }}
            isIconOnly
            tabIndex={isCurrent ? 0 : -1}
            onDone={onDone}
          />
        ))}
      </td>
    </tr>
  );
}
