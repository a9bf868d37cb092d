// Score a rule table on the arrays from rrlab/tuning/explorer.py. A matrix is requests x modes, in row-major order.

async function decodeArray(text, ArrayType) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  const reader = new DecompressionStream("deflate");
  const decompressed = new Response(new Response(bytes).body.pipeThrough(reader));
  return new ArrayType(await decompressed.arrayBuffer());
}

async function decodeDataset(encoded) {
  const dataset = { requestCount: encoded.requestCount, features: new Map(), means: new Map(), percentiles: new Map() };
  for (const [name, text] of encoded.features) dataset.features.set(name, await decodeArray(text, Float64Array));
  for (const [name, text] of encoded.percentiles) dataset.percentiles.set(name, await decodeArray(text, Float32Array));
  for (const [name, values, weights] of encoded.means) {
    dataset.means.set(name, {
      values: await decodeArray(values, Float32Array),
      weights: weights && (await decodeArray(weights, Float32Array)),
    });
  }
  dataset.ruleMasks = await Promise.all(encoded.ruleMasks.map((text) => decodeArray(text, Uint8Array)));
  const rowCounts = await decodeArray(encoded.rowCounts, Uint32Array);
  dataset.rowOffsets = new Uint32Array(rowCounts.length + 1);
  rowCounts.forEach((count, cell) => (dataset.rowOffsets[cell + 1] = dataset.rowOffsets[cell] + count));
  return dataset;
}

function getThreshold(table, threshold) {
  return table.rules[threshold.ruleIndex].when[threshold.feature][threshold.side];
}

/** Return each request's index in `page.modes`, or -1 for a mode that the traces lack. */
function routeRequests(page, dataset, table) {
  const choices = new Int32Array(dataset.requestCount).fill(page.modes.indexOf(table.default));
  // The first matching rule wins, so it is applied last.
  for (let ruleIndex = table.rules.length - 1; ruleIndex >= 0; ruleIndex--) {
    const matches = dataset.ruleMasks[ruleIndex].slice();
    for (const threshold of page.thresholds.filter((entry) => entry.ruleIndex === ruleIndex)) {
      const values = dataset.features.get(threshold.feature);
      const sign = threshold.side === "max" ? 1 : -1;
      const limit = sign * getThreshold(table, threshold);
      // NaN, the missing value, meets no bound.
      for (let index = 0; index < matches.length; index++) matches[index] &= sign * values[index] <= limit;
    }
    const mode = page.modes.indexOf(table.rules[ruleIndex].mode);
    for (let index = 0; index < matches.length; index++) if (matches[index]) choices[index] = mode;
  }
  return choices;
}

function computeMean({ values, weights }, cells) {
  let total = 0;
  let totalWeight = 0;
  for (const cell of cells) {
    if (Number.isNaN(values[cell])) continue;
    total += values[cell];
    totalWeight += weights ? weights[cell] : 1;
  }
  return totalWeight ? total / totalWeight : null;
}

/** Interpolate linearly between the two nearest measurements, as numpy.percentile does. */
function computeP95(values, rowOffsets, cells) {
  const chosen = new Float32Array(values.length);
  let count = 0;
  for (const cell of cells) {
    for (let row = rowOffsets[cell]; row < rowOffsets[cell + 1]; row++) {
      if (!Number.isNaN(values[row])) chosen[count++] = values[row];
    }
  }
  if (!count) return null;
  const sorted = chosen.subarray(0, count).sort();
  const position = 0.95 * (count - 1);
  const lower = sorted[Math.floor(position)];
  return lower + (position % 1) * (sorted[Math.ceil(position)] - lower);
}

/** Return whether some request has a similarity in a lossy mode, and safe modes serve all such requests. */
function hasOnlySafeComparisons(page, similarities, choices) {
  let hasComparison = false;
  for (let cell = 0; cell < similarities.length; cell++) {
    if (Number.isNaN(similarities[cell])) continue;
    if (!page.isSafe[choices[Math.floor(cell / page.modes.length)]]) return false;
    hasComparison = true;
  }
  return hasComparison;
}

/** Return `metrics` by key and the share of each mode, or null if a request goes to a mode that the traces lack. */
function scoreTable(page, dataset, table) {
  const choices = routeRequests(page, dataset, table);
  if (choices.includes(-1)) return null;
  const cells = choices.map((mode, index) => index * page.modes.length + mode);
  const metrics = new Map();
  for (const { key, offset } of page.metrics) {
    let value;
    if (dataset.means.has(key)) value = computeMean(dataset.means.get(key), cells);
    else if (dataset.percentiles.has(key)) value = computeP95(dataset.percentiles.get(key), dataset.rowOffsets, cells);
    else continue;
    metrics.set(key, value === null ? null : value + offset);
  }
  if (metrics.get("similarity") === null && hasOnlySafeComparisons(page, dataset.means.get("similarity").values, choices)) {
    metrics.set("similarity", 1);
  }
  const modeCounts = page.modes.map(() => 0);
  for (const mode of choices) modeCounts[mode]++;
  return { metrics, modeShares: modeCounts.map((count) => count / choices.length) };
}
