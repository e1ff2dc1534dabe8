// One chart for each metric: the pooled figure in bold, over the plotted sites' own.

import { Chart, colour } from "./chart.js";
import { byId, el, fill } from "./dom.js";
import { figure } from "./format.js";

const MOST_CHARTS = 24;

let charts = [];
let drawnFor = null;

export function showCurves({ points, plotted }) {
  const scored = points.filter((point) => Object.keys(point.metrics).length);
  const names = new Set(scored.flatMap((point) => Object.keys(point.metrics)));
  const metrics = [...names].sort((a, b) => (b === "loss") - (a === "loss")).slice(0, MOST_CHARTS);
  byId("learning").hidden = !metrics.length;

  const sites = [...plotted].map(([label, site]) => ({ label, key: `site-${site.colour}` }));
  const layout = JSON.stringify([metrics, sites]);
  if (layout !== drawnFor) rebuild(metrics, sites);
  drawnFor = layout;

  const rounds = scored.map((point) => point.round);
  const sources = [...[...plotted.values()].map((site) => site.visits), scored];
  const lookups = sources.map((rows) => new Map(rows.map((row) => [row.round, row.metrics])));
  metrics.forEach((metric, index) => {
    const valueOf = (figures) => (Number.isFinite(figures?.[metric]) ? figures[metric] : null);
    const columns = lookups.map((lookup) => rounds.map((round) => valueOf(lookup.get(round))));
    charts[index].show(rounds, columns, figure(columns.at(-1).at(-1)));
  });
}

function rebuild(metrics, sites) {
  const line = (series, width) => ({
    ...series,
    width,
    stroke: colour(series.key),
    spanGaps: true,
    points: { show: (plot) => plot.data[0].length < 3, fill: colour(series.key) },
  });
  const pooled = { label: "pooled", key: "pooled" };
  const series = [...sites.map((site) => line(site, 1.25)), line(pooled, 2.75)];
  charts.forEach((chart) => chart.remove());
  charts = metrics.map(
    (title) => new Chart(byId("curves"), { title, series, format: figure, height: 210 }),
  );
  const keys = [pooled, ...sites].map(({ label, key }) =>
    el("span", { class: `key ${key}`, title: label }, label),
  );
  fill(byId("legend"), keys);
}
