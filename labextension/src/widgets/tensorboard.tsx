/** Leads to a TensorBoard on the kernel's machine, where there is no JupyterLab to open it in a tab. */

import { Hint } from '../views/controls';

declare global {
  /** What Colab gives a cell's outputs. */
  var google: { colab?: { kernel?: { proxyPort(port: number): Promise<string> } } } | undefined;
}

export interface Board {
  url: string;
  /** Colab's proxy serves only frames of its own page. */
  isFramed: boolean;
}

/** `key` is that of a link which starts TensorBoard. */
export async function openBoard(port: number, key?: string): Promise<Board> {
  const colab = globalThis.google?.colab?.kernel;
  const url = new URL(colab ? await colab.proxyPort(port) : `http://127.0.0.1:${port}/`);
  if (key) url.searchParams.set('key', key);
  // As TensorBoard's own magic does: its page then avoids POST, which the proxy does not pass on.
  if (colab) url.searchParams.set('tensorboardColab', 'true');
  // Any other page may be on another machine, or is VS Code's, which follows links but allows no pop-up.
  else if (['localhost', '127.0.0.1'].includes(location.hostname)) window.open(url, '_blank', 'noopener');
  return { url: url.href, isFramed: !!colab };
}

export function BoardView({ url, isFramed }: Board) {
  if (isFramed) return <iframe class="jt-board" title="TensorBoard" src={url} />;
  return (
    <Hint>
      <a href={url} target="_blank" rel="noopener noreferrer">
        Open TensorBoard
      </a>
      . It is on port {new URL(url).port} of the kernel's machine.
    </Hint>
  );
}
