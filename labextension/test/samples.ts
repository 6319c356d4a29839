/** What the Python side might send. */

import type { Summary } from '../src/model';

export function summary(changes: Partial<Summary> = {}): Summary {
  return {
    name: 'train',
    id: '1',
    status: 'Running',
    backend: 'local',
    reason: '',
    progress: null,
    is_held: false,
    attempt: 0,
    work: 'cell',
    notebook: '',
    sweep: '',
    nodes: 1,
    nproc: 1,
    gpus: 0,
    created: '2030-01-01T00:00:00',
    created_s: 1893456000,
    duration_s: 1,
    ...changes,
  };
}
