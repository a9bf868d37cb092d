// The controls, figures and download of the tuning report. Names from the user are only ever set as text.

const page = JSON.parse(document.getElementById("explorer-data").textContent);
const [INITIAL_PRESET, TUNED_PRESET] = [0, 1];
const PLOT = { left: 64, right: 505, top: 18, bottom: 228 };
const CUSTOM_PRESET = "-1";
const FORMATTERS = {
  number: (value) =>
    value.toLocaleString("en-US", Math.abs(value) >= 99.95 ? { maximumFractionDigits: 0 } : { minimumSignificantDigits: 3, maximumSignificantDigits: 3 }),
  points: (value) => value.toLocaleString("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "exceptZero" }),
  share: (value) => value.toLocaleString("en-US", { style: "percent", maximumFractionDigits: 2 }),
  similarity: (value) => value.toFixed(2),
};
const state = { table: null, dataset: null, presetScores: [] };
const controlUpdaters = [];

function getElement(name) {
  return document.getElementById(`explorer-${name}`);
}

function appendElement(parent, tagName, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function isSameRule(first, second) {
  return first.mode === second.mode && JSON.stringify(first.when) === JSON.stringify(second.when);
}

function isSameTable(first, second) {
  return first.default === second.default && first.rules.every((rule, index) => isSameRule(rule, second.rules[index]));
}

function selectPreset(index) {
  state.table = structuredClone(page.presets[index].table);
  renderResults(index);
}

/** Set a threshold, but not beyond the other bound of its range. */
function setThreshold(threshold, value) {
  const range = state.table.rules[threshold.ruleIndex].when[threshold.feature];
  if (threshold.side === "max") range.max = Math.max(value, range.min ?? -Infinity);
  else range.min = Math.min(value, range.max ?? Infinity);
  renderResults();
}

function addThresholdControl(parent, threshold) {
  const presetValues = page.presets.map((preset) => getThreshold(preset.table, threshold));
  const stops = [...new Set([...threshold.candidates, ...presetValues])].sort((first, second) => first - second);
  const row = appendElement(parent, "div", { class: "threshold" });
  appendElement(row, "span", {}, `${threshold.feature} ${threshold.side === "max" ? "≤" : "≥"}`);
  const slider = appendElement(row, "input", { type: "range", max: stops.length - 1, "aria-label": threshold.name });
  const field = appendElement(row, "input", { type: "number", step: "any", "aria-label": threshold.name });
  slider.addEventListener("input", () => setThreshold(threshold, stops[slider.valueAsNumber]));
  field.addEventListener("change", () => {
    setThreshold(threshold, Number.isFinite(field.valueAsNumber) ? field.valueAsNumber : getThreshold(state.table, threshold));
  });
  controlUpdaters.push(() => {
    const value = getThreshold(state.table, threshold);
    field.value = value;
    slider.value = Math.max(stops.findLastIndex((stop) => stop <= value), 0);
    slider.setAttribute("aria-valuetext", value);
  });
}

function addRuleControls({ label, conditions }, ruleIndex) {
  const getMode = (table) => table.rules[ruleIndex]?.mode ?? table.default;
  const group = appendElement(getElement("rules"), "fieldset");
  appendElement(group, "legend", {}, conditions ? `${label}: ${conditions}` : label);
  for (const threshold of page.thresholds) if (threshold.ruleIndex === ruleIndex) addThresholdControl(group, threshold);
  const modes = [...new Set([...page.modes, ...page.presets.map((preset) => getMode(preset.table))])];
  const select = appendElement(appendElement(group, "label", {}, "mode "), "select", { "aria-label": `${label}.mode` });
  for (const mode of modes) appendElement(select, "option", {}, mode);
  select.addEventListener("change", () => {
    const rule = state.table.rules[ruleIndex];
    if (rule) rule.mode = modes[select.selectedIndex];
    else state.table.default = modes[select.selectedIndex];
    renderResults();
  });
  controlUpdaters.push(() => (select.selectedIndex = modes.indexOf(getMode(state.table))));
}

function getComparableValue(score, metric) {
  return score?.metrics.get(metric.key) ?? metric.losslessValue ?? null;
}

function describeChange(metric, before, after) {
  if (before === null || after === null || (metric.isRelative && !before)) return { text: "", isWorse: false };
  const change = metric.isRelative ? after / before - 1 : after - before;
  const isWorse = (metric.isHigherBetter ? -change : change) > metric.tolerance;
  let text = metric.isRelative ? `${FORMATTERS.points(100 * change)}%` : FORMATTERS[metric.format](change);
  if (change > 0 && !metric.isRelative && !text.startsWith("+")) text = `+${text}`;
  return { text: isWorse ? `${text} worse` : text, isWorse };
}

function renderMetrics(score) {
  const body = getElement("metrics").tBodies[0];
  const initialScore = state.presetScores[INITIAL_PRESET];
  body.replaceChildren();
  for (const metric of page.metrics.filter(({ key }) => score?.metrics.has(key))) {
    const formatValue = (value) => (value === null ? "" : FORMATTERS[metric.format](value));
    const value = score.metrics.get(metric.key);
    const change = describeChange(metric, getComparableValue(initialScore, metric), getComparableValue(score, metric));
    const row = appendElement(body, "tr", { "data-metric": metric.key, "data-value": value });
    appendElement(row, "th", { scope: "row" }, metric.label);
    appendElement(row, "td", {}, formatValue(initialScore.metrics.get(metric.key)));
    appendElement(row, "td", { class: "best" }, formatValue(value));
    appendElement(row, "td", { class: change.isWorse ? "worse" : "" }, change.text);
  }
  const shares = (score?.modeShares ?? []).map((share, index) => share && `${page.modes[index]} ${FORMATTERS.share(share)}`);
  getElement("modes").textContent = score ? `Modes: ${shares.filter(Boolean).join(", ")}.` : "";
}

/** Return a linear scale that covers `values` with a margin, and round ticks for it. */
function createScale(values, start, end) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max(0.08 * (max - min), 0.005 * Math.abs(max)) || 0.01;
  const [low, high] = [min - margin, max + margin];
  const magnitude = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = magnitude * [1, 2, 5, 10].find((factor) => (high - low) / (magnitude * factor) <= 6);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) ticks.push(count * step + 0);
  return { ticks, project: (value) => start + ((value - low) / (high - low)) * (end - start) };
}

function renderAxes(plot, xScale, yScale, xMetric, yMetric) {
  const formatTick = (value, metric) =>
    value.toLocaleString("en-US", { maximumSignificantDigits: 6, style: metric.format === "share" ? "percent" : "decimal" });
  for (const tick of xScale.ticks) {
    const x = xScale.project(tick);
    appendElement(plot, "line", { x1: x, x2: x, y1: PLOT.top, y2: PLOT.bottom, stroke: "#e1e5e9" });
    appendElement(plot, "text", { x, y: PLOT.bottom + 16, "text-anchor": "middle" }, formatTick(tick, xMetric));
  }
  for (const tick of yScale.ticks) {
    const y = yScale.project(tick);
    appendElement(plot, "line", { x1: PLOT.left, x2: PLOT.right, y1: y, y2: y, stroke: "#e1e5e9" });
    appendElement(plot, "text", { x: PLOT.left - 6, y: y + 4, "text-anchor": "end" }, formatTick(tick, yMetric));
  }
  const labelPosition = `translate(12 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)`;
  appendElement(plot, "text", { transform: labelPosition, "text-anchor": "middle" }, yMetric.label);
  appendElement(plot, "text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.bottom + 36, "text-anchor": "middle" }, xMetric.label);
}

function renderPresetPoint(plot, index, x, y) {
  const { name, verdict } = page.presets[index];
  const color = ["#545c64", "#e69f00"][index] ?? "#0072b2";
  const fill = verdict === "certified" ? color : "#fff";
  const attributes = { cx: x, cy: y, r: 6, fill, stroke: color, "stroke-width": 2, role: "button", "aria-label": name };
  const point = appendElement(plot, "circle", attributes);
  appendElement(point, "title", {}, `${name}: ${verdict}`);
  point.addEventListener("click", () => selectPreset(index));
  if (index > TUNED_PRESET) return;
  const anchor = x > (PLOT.left + PLOT.right) / 2 ? "end" : "start";
  const position = { x: x + (anchor === "end" ? -12 : 12), y: y + (index === TUNED_PRESET ? -8 : 16) };
  appendElement(plot, "text", { ...position, "text-anchor": anchor, "pointer-events": "none" }, name);
}

function renderPlot(score) {
  const plot = getElement("plot");
  const xMetric = page.metrics[0];
  const yMetric = page.metrics.find(({ key }) => key === getElement("axis").value);
  const points = [...state.presetScores, score]
    .map((entry, index) => ({ index, x: getComparableValue(entry, xMetric), y: getComparableValue(entry, yMetric) }))
    .filter(({ x, y }) => x !== null && y !== null);
  plot.replaceChildren();
  if (!points.length) return;
  const xScale = createScale(points.map(({ x }) => x), PLOT.left, PLOT.right);
  const yScale = createScale(points.map(({ y }) => y), PLOT.bottom, PLOT.top);
  renderAxes(plot, xScale, yScale, xMetric, yMetric);
  // The initial and tuned tables are drawn last, so that the front does not cover them.
  for (const point of points.reverse()) {
    const [x, y] = [xScale.project(point.x), yScale.project(point.y)];
    if (point.index < page.presets.length) renderPresetPoint(plot, point.index, x, y);
    else appendElement(plot, "circle", { cx: x, cy: y, r: 10, fill: "none", stroke: "#b3261e", "stroke-width": 2 });
  }
}

function renderResults(presetIndex = page.presets.findLastIndex((preset) => isSameTable(preset.table, state.table))) {
  const score = scoreTable(page, state.dataset, state.table);
  const preset = page.presets[presetIndex];
  for (const updateControl of controlUpdaters) updateControl();
  getElement("preset").value = presetIndex;
  getElement("error").hidden = score !== null;
  getElement("error").textContent = "This rule table sends a request to a mode that the traces lack, so it has no figures.";
  getElement("verdict").textContent = preset
    ? `Tuning tested this rule table (${preset.name}): ${preset.verdict}.`
    : "This rule table is untested.";
  renderMetrics(score);
  renderPlot(score);
}

async function selectDataset() {
  getElement("results").setAttribute("aria-busy", true);
  const index = getElement("dataset").selectedIndex;
  const dataset = await decodeDataset(page.datasets[index]);
  if (index !== getElement("dataset").selectedIndex) return; // A later selection replaces this one.
  state.dataset = dataset;
  state.presetScores = page.presets.map((preset) => scoreTable(page, dataset, preset.table));
  const axis = getElement("axis");
  const keys = [axis.value, "energy_j", "score_delta_pp", "disagreement", "similarity", "ttft_p95_ms", "p95_ms"];
  const metrics = page.metrics.slice(1).filter(({ key }) => dataset.means.has(key) || dataset.percentiles.has(key));
  axis.replaceChildren(...metrics.map(({ key, label }) => new Option(label, key)));
  axis.value = keys.find((key) => metrics.some((metric) => metric.key === key));
  if (state.table) renderResults();
  else selectPreset(TUNED_PRESET);
  getElement("results").setAttribute("aria-busy", false);
}

/** Save the table, with a rule's note only if the rule is as its author wrote it. */
function downloadTable() {
  const initialRules = page.presets[INITIAL_PRESET].table.rules;
  const rules = state.table.rules.map((rule, index) => {
    const note = isSameRule(rule, initialRules[index]) ? initialRules[index].note : undefined;
    return { when: rule.when, mode: rule.mode, note };
  });
  const content = { ...page.fileHeader, default: state.table.default, rules, ...page.fileFooter };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([`${JSON.stringify(content, null, 2)}\n`], { type: "application/json" }));
  link.download = "rule-table.json";
  link.click();
  URL.revokeObjectURL(link.href);
}

getElement("dataset").append(...page.datasets.map(({ label }) => new Option(label)));
getElement("preset").append(...page.presets.map(({ name }, index) => new Option(name, index)));
appendElement(getElement("preset"), "option", { value: CUSTOM_PRESET, disabled: "" }, "your own");
await selectDataset();
page.rules.forEach(addRuleControls);
for (const updateControl of controlUpdaters) updateControl();
getElement("preset").addEventListener("change", (event) => selectPreset(Number(event.target.value)));
getElement("dataset").addEventListener("change", selectDataset);
getElement("axis").addEventListener("change", () => renderResults());
getElement("download").addEventListener("click", downloadTable);
