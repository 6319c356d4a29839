/** The upper part of the table of runs: its filters, and the rows that pass them. */

import { useMemo, useRef, useState } from 'preact/hooks';
import { count, messageOf } from '../format';
import { PARTS, sorted } from '../views/cells';
import { Hint } from '../views/controls';
import { type Candidate, type Choices, candidatesOf, shownAmong } from './columns';
import { type Dates, filtered, PERIODS } from './filter';
import { Grid, type RowActions } from './grid';
import type { Row } from './rows';
import { AT_FIRST, type TableState, withTicks } from './state';

interface Props {
  /** Null until the jobs are known. */
  all: Row[] | null;
  unread: number;
  trouble: string;
  state: TableState;
  actions: RowActions;
  onChange(changes: Partial<TableState>): void;
  onPoint(name?: string): void;
}

const FILTER_HELP =
  'All words must fit: a name, notebook, status, date or text input.\n' +
  'lr=0.01 and loss<0.3 compare a value, and -failed leaves runs out.';

export function RunsTable({ all, unread, trouble, state, actions, onChange, onPoint }: Props) {
  const { text, dates, order, choices, ticked } = state;
  const box = useRef<HTMLDivElement>(null);
  const [outcome, setOutcome] = useState<unknown>();
  // The hour is among these so that "Today" moves on in a tab that stays open.
  const matching = useMemo(() => filtered(all ?? [], text, dates), [all, text, dates, new Date().getHours()]);
  const rows = useMemo(() => sorted(matching, order), [matching, order]);
  const candidates = useMemo(() => candidatesOf(matching), [matching]);
  const columns = shownAmong(candidates, rows.length, choices, order.key);
  const amount =
    all && `${rows.length < all.length ? `${rows.length.toLocaleString('en')} of ` : ''}${count(all.length, 'run')}`;
  return (
    <div ref={box} class="jt-runs-table">
      <div class="jt-row jt-filters">
        <input
          type="search"
          aria-label="Filter the runs"
          placeholder="Filter, as in: resnet complete loss<0.3"
          title={FILTER_HELP}
          value={text}
          onInput={(event) => onChange({ text: event.currentTarget.value })}
          onKeyDown={(event) => {
            if (event.key !== 'ArrowDown' && event.key !== 'Enter') return;
            event.preventDefault();
            box.current?.querySelector<HTMLElement>('.jt-grid > table')?.focus({ preventScroll: true });
          }}
        />
        <DateFilter dates={dates} onChange={(changes) => onChange({ dates: { ...dates, ...changes } })} />
        <span class="jt-dim jt-fill" role="status">
          {amount ?? 'Loading…'}
          {unread > 0 && `, reading the values of ${unread.toLocaleString('en')}…`}
        </span>
        <ColumnPicker candidates={candidates} shown={columns} choices={choices} onChange={onChange} />
      </div>
      <Grid
        rows={rows}
        columns={columns}
        order={order}
        ticked={ticked}
        actions={actions}
        onSort={(order) => onChange({ order })}
        onTick={(ids, isOn) => onChange({ ticked: withTicks(ticked, ids, isOn) })}
        onPoint={onPoint}
        onDone={setOutcome}
      />
      {all?.length === 0 && (
        <p class="jt-empty">
          No runs yet. Put <code>%%train</code> on a cell to start one.
        </p>
      )}
      {!!all?.length && !rows.length && !unread && (
        <p class="jt-empty">
          No run fits the filters.
          <button type="button" class="jt-button" onClick={() => onChange({ text: '', dates: AT_FIRST.dates })}>
            Show all
          </button>
        </p>
      )}
      <div class="jt-outcome" aria-live="polite">
        {trouble && <Hint isTrouble>{trouble}</Hint>}
        {!!outcome && <Hint isTrouble={outcome instanceof Error}>{messageOf(outcome)}</Hint>}
      </div>
    </div>
  );
}

function DateFilter({ dates, onChange }: { dates: Dates; onChange(changes: Partial<Dates>): void }) {
  const day = (end: 'from' | 'to', label: string) => (
    <input
      type="date"
      aria-label={label}
      value={dates[end]}
      onInput={(event) => onChange({ [end]: event.currentTarget.value })}
    />
  );
  return (
    <>
      <select
        aria-label="Dates"
        value={dates.period}
        onChange={(event) => onChange({ period: event.currentTarget.value as Dates['period'] })}
      >
        {PERIODS.map((period) => (
          <option key={period} value={period}>
            {period}
          </option>
        ))}
      </select>
      {dates.period === 'Between' && (
        <>
          {day('from', 'First day')}
          <span class="jt-dim">and</span>
          {day('to', 'Last day')}
        </>
      )}
    </>
  );
}

interface PickerProps extends Pick<Props, 'onChange'> {
  candidates: Candidate[];
  shown: Candidate[];
  choices: Choices;
}

function ColumnPicker({ candidates, shown, choices, onChange }: PickerProps) {
  const [isOpen, setOpen] = useState(false);
  const hidden = candidates.length - shown.length;
  return (
    <>
      <button type="button" class="jt-button" popovertarget="jt-columns">
        Columns{hidden > 0 && <span class="jt-dim">({hidden} hidden)</span>}
      </button>
      <div id="jt-columns" popover="auto" onToggle={(event) => setOpen(event.newState === 'open')}>
        <button type="button" class="jt-button" onClick={() => onChange({ choices: {} })}>
          Choose automatically
        </button>
        {Object.entries(PARTS).map(([part, label]) => {
          const ofPart = isOpen ? candidates.filter(({ column }) => column[0] === part) : [];
          return (
            ofPart.length > 0 && (
              <fieldset key={part}>
                <legend class="jt-dim">{label}</legend>
                {ofPart.map((each) => (
                  <label key={each.column[1]} class="jt-row">
                    <input
                      type="checkbox"
                      checked={shown.includes(each)}
                      onChange={() =>
                        onChange({ choices: { ...choices, [String(each.column)]: !shown.includes(each) } })
                      }
                    />
                    {each.column[1]}
                  </label>
                ))}
              </fieldset>
            )
          );
        })}
      </div>
    </>
  );
}
