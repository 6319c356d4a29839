import { LabIcon } from '@jupyterlab/ui-components';

/** A chip with a play sign. */
export const trainerIcon = new LabIcon({
  name: 'jupyter-trainer:jobs',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161" fill-rule="evenodd" d="M4 4h4V1h2v3h4V1h2v3h4v4h3v2h-3v4h3v2h-3v4h-4v3h-2v-3h-4v3H8v-3H4v-4H1v-2h3v-4H1V8h3zm2 2v12h12V6zm3.5 2L16 12l-6.5 4z"/>
  </svg>`,
});

/** Two falling curves. */
export const curvesIcon = new LabIcon({
  name: 'jupyter-trainer:curves',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16" fill="none">
    <path class="jp-icon3" stroke="#616161" stroke-width="2" d="M3 3v18h18M7 4c1 9 5 13 14 13M12 4c1 5 4 7 9 7"/>
  </svg>`,
});
