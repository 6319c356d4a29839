/** The server extension's routes. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';
import type {
  Comparison,
  Debugging,
  Difference,
  Fetched,
  FilePage,
  Job,
  JobRef,
  Listing,
  LogPage,
  LogQuery,
  Place,
  RunValues,
  Summary,
} from '../model';

const NO_EXTENSION =
  'The Jupyter server does not have jupyter-trainer. Install it where the server runs, and restart the server.';
const NO_SERVER = 'The Jupyter server does not answer. Check that it runs and that you are logged in.';

class MissingJob extends Error {}

export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  jobs(): Promise<Listing> {
    return this.request('GET', 'jobs');
  }

  async endWarm(): Promise<void> {
    await this.request('DELETE', 'warm');
  }

  async endSession(name: string, discard: boolean): Promise<void> {
    await this.request('POST', `sessions/${encodeURIComponent(name)}/end`, discard ? { discard: 'true' } : {});
  }

  /** Null if there is no such job. */
  job({ name, id }: JobRef): Promise<Job | null> {
    return this.request<Job>('GET', `jobs/${encodeURIComponent(name)}`, { id }).catch((error: unknown) => {
      if (error instanceof MissingJob) return null;
      throw error;
    });
  }

  log({ name, id }: JobRef, { instance, search, until }: LogQuery): Promise<LogPage> {
    return this.request('GET', `jobs/${encodeURIComponent(name)}/log`, {
      id,
      instance,
      search,
      until: `${until ?? ''}`,
    });
  }

  files({ name, id }: JobRef, search: string): Promise<FilePage> {
    return this.request('GET', `jobs/${encodeURIComponent(name)}/files`, { id, search });
  }

  fetchFile({ name, id }: JobRef, path: string): Promise<Fetched> {
    return this.request('POST', `jobs/${encodeURIComponent(name)}/files`, { id }, JSON.stringify({ path }));
  }

  async stop({ name, id }: JobRef): Promise<void> {
    await this.request('POST', `jobs/${encodeURIComponent(name)}/stop`, { id });
  }

  async resume({ name, id }: JobRef): Promise<void> {
    await this.request('POST', `jobs/${encodeURIComponent(name)}/continue`, { id });
  }

  async answer({ name, id }: JobRef, ticket: string, text: string): Promise<void> {
    await this.request('POST', `jobs/${encodeURIComponent(name)}/answer`, { id }, JSON.stringify({ ticket, text }));
  }

  /** Without the jobs that have been deleted. */
  comparison(jobs: JobRef[]): Promise<Comparison> {
    return this.request('POST', 'comparison', {}, JSON.stringify(jobs));
  }

  /** Without the jobs that have been deleted, or cannot be read. */
  async values(jobs: JobRef[]): Promise<RunValues[]> {
    return (await this.request<{ runs: RunValues[] }>('POST', 'values', {}, JSON.stringify(jobs))).runs;
  }

  difference(from: JobRef, to: JobRef): Promise<Difference> {
    return this.request('POST', 'difference', {}, JSON.stringify([from, to]));
  }

  /** Gives the new job. */
  rerun({ name, id }: JobRef): Promise<Summary> {
    return this.request('POST', `jobs/${encodeURIComponent(name)}/rerun`, { id });
  }

  async delete({ name, id }: JobRef): Promise<void> {
    await this.request('DELETE', `jobs/${encodeURIComponent(name)}`, { id });
  }

  debug({ name, id }: JobRef): Promise<Debugging> {
    return this.request('POST', `jobs/${encodeURIComponent(name)}/debug`, { id });
  }

  /** Gives the file's path. */
  async addToVsCode({ name, id }: JobRef): Promise<string> {
    return (await this.request<{ path: string }>('POST', `jobs/${encodeURIComponent(name)}/vscode`, { id })).path;
  }

  async discover(): Promise<void> {
    await this.request('POST', 'discovery');
  }

  async gpus(): Promise<Place[]> {
    return (await this.request<{ places: Place[] }>('GET', 'gpus')).places;
  }

  /** Gives its port. */
  async tensorBoard(names: string[]): Promise<number> {
    const query = names.map((name) => ['job', name]);
    return (await this.request<{ port: number }>('POST', 'tensorboard', query)).port;
  }

  /** Where this browser finds a loopback port of the server's machine. */
  async urlOf(port: number): Promise<string> {
    const { is_there: hasProxy } = await this.request<{ is_there: boolean }>('GET', 'proxy');
    if (hasProxy) return URLExt.join(this.settings.baseUrl, 'proxy', `${port}/`);
    if (['localhost', '127.0.0.1', '[::1]'].includes(location.hostname)) return `http://127.0.0.1:${port}/`;
    throw new Error(
      `It is on port ${port} of the server's machine, which this browser can reach only through a proxy. ` +
        'Run `pip install jupyter-server-proxy` where the server runs, and restart the server.',
    );
  }

  private async request<T>(
    method: string,
    path: string,
    query: Record<string, string> | string[][] = {},
    sent?: string,
  ): Promise<T> {
    const url = `${URLExt.join(this.settings.baseUrl, 'jupyter-trainer', path)}?${new URLSearchParams(query)}`;
    const response = await ServerConnection.makeRequest(url, { method, body: sent }, this.settings).catch(() => {
      throw new Error(NO_SERVER);
    });
    if (!response.headers.get('Content-Type')?.includes('json')) {
      throw new Error(response.status === 404 ? NO_EXTENSION : NO_SERVER);
    }
    const body = await response.json();
    if (response.ok) return body;
    if (response.status === 403)
      throw new Error('Jupyter does not allow this. Log in again, or ask its administrator.');
    throw new (response.status === 404 ? MissingJob : Error)(body.message || "It failed. The server's log says why.");
  }
}
