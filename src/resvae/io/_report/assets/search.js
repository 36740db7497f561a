// The search lists its hits under the search bar, and leaves the rest of the page as it is.
const MAX_PARTIAL_HITS = 500;
const MAX_PEAKS_IN_REGION = 50;
const MAX_LINKS = 12;
const DEBOUNCE_MS = 120;

const input = document.querySelector("input"), results = document.getElementById("results");
const foldCase = text => text.normalize().toLowerCase().replace(/^(ens[a-z]*\d+)\.\d+$/, "$1");
const sets = data.tables.filter(table => table.isSet);

function memoizeMap(convert) {
  const cache = new Map();
  return values => cache.get(values) ?? cache.set(values, values.map(convert)).get(values);
}

// Accepts chr1:100-200, chr1-100-200, 1_100_200 and the position chr1:150.
function parseRegion(text) {
  const match = /^(?:chr)?(\S+?)[:_-](\d+)[_-](\d+)$/i.exec(text) ?? /^(?:chr)?(\S+):(\d+)$/i.exec(text);
  return match && {chromosome: match[1].toLowerCase(), start: Number(match[2]), end: Number(match[3] ?? match[2])};
}

// Remove the thousands separators and spaces with which genome browsers write a region.
const normalizeRegions = text => text.replace(
  /(:|\bchr\w+-)\s*\d+(,\d{3}(?!\d))*(\s*[-–]\s*\d+(,\d{3}(?!\d))*)?/gi,
  region => region.replace(/[,\s]/g, "").replace("–", "-"),
);

// "NK cells" and "nk" have the same words.
const splitWords = text => (foldCase(text).match(/[\p{L}\p{N}]+/gu) ?? [])
  .filter(word => !/^(cell|cluster)s?$/.test(word)).map(word => word.replace(/(?<=..)s$/, ""));

const foldAll = memoizeMap(foldCase), parseAllRegions = memoizeMap(parseRegion);
const labels = [...document.querySelectorAll(".label")].map(label => {
  const name = label.querySelector("h4").textContent, {qualifier} = label.dataset;
  const group = qualifier ? `${name} (${qualifier})` : name;
  return {anchor: label.id, folded: foldCase(name), words: splitWords(name), group};
});

// Return the rows whose case-folded value in one of `columns` passes `test`. Each links to its table.
function findRows(tables, columns, test, limit = Infinity) {
  const rows = [];
  for (const table of tables) {
    const lists = columns.filter(column => column in table.values).map(column => foldAll(table.values[column]));
    for (let index = 0; lists.length && index < lists[0].length && rows.length < limit; index++) {
      if (lists.some(list => test(list[index]))) rows.push({group: table.name, ...getRow(table, index), anchor: table.anchor});
    }
  }
  return rows;
}

// Return the measured features that have this name or identifier, or else the peaks that overlap this region.
function findFeatures(word) {
  const folded = foldCase(word), region = parseRegion(word);
  const filterFeatures = test => data.featureLists.flatMap(list => list.names.flatMap((name, index) =>
    test(list, index) ? [{list, index, name, key: foldCase((list.identifiers ?? list.names)[index])}] : []));
  const named = filterFeatures((list, index) =>
    foldAll(list.names)[index] === folded || foldAll(list.identifiers ?? list.names)[index] === folded);
  return named.length || !region ? named : filterFeatures((list, index) => {
    const peak = parseAllRegions(list.names)[index];
    return peak?.chromosome === region.chromosome && peak.start <= region.end && peak.end >= region.start;
  });
}

// Return the statistics of a detected feature in the labels that come closest to selecting it.
function getRejections({list, index, name}) {
  return index >= list.detectedCount ? [] : list.rejections.flatMap(table =>
    Array.from({length: table.depth}, (_, offset) => getRow(table, index * table.depth + offset))
      .filter(row => row.reason >= 0)
      .map((row, order) => ({...row, ...table.groups[row.group], feature: name, reason: table.reasons[row.reason], order})));
}

// Return the number of these rows' labels in words, and links to them.
function linkLabels(rows) {
  const distinct = [...new Map(rows.map(row => [row.anchor, row])).values()];
  const links = distinct.slice(0, MAX_LINKS).flatMap(row => ["; ", createLabelLink(row)]);
  return [`${formatCount(distinct.length, "label")}: `, ...links.slice(1), distinct.length > MAX_LINKS ? "; and more." : "."];
}

function describeFeature(feature) {
  const {list, index, name, key} = feature, rejected = getRejections(feature);
  const selected = findRows(sets, [list.identifiers ? "identifier" : "feature"], value => value === key)
    .sort((a, b) => a.rank - b.rank);
  let line = [" was measured, but is in no set."];
  if (selected.length) line = [" is selected for ", ...linkLabels(selected)];
  else if (index >= list.modelledCount) line = [" was measured, but was left out of this analysis."];
  else if (index >= list.detectedCount) line = [" is in no set: it was measured, but not detected in any cell."];
  else {
    rejected.filter(row => row.order === 0).forEach((row, position) =>
      line.push(position ? " In " : " It comes closest in ", createLabelLink(row), position ? ", " : ", where ", `${row.reason}.`));
  }
  return {lines: [[createElement("b", {}, name), ...line]], selected, rejected};
}

// Look up one word as a feature, as a region, and as the gene near a peak.
function lookUpWord(word) {
  const folded = foldCase(word), features = findFeatures(word), shownFeatures = features.slice(0, MAX_PEAKS_IN_REGION);
  const descriptions = shownFeatures.map(describeFeature), collect = part => descriptions.flatMap(item => item[part]);
  // Two modalities may have a feature of the same name.
  const getText = line => line.map(part => part.textContent ?? part).join("");
  const lines = [...new Map(collect("lines").map(line => [getText(line), line])).values()];
  const selected = [...new Map(collect("selected").map(row => [`${row.group} ${row.rank}`, row])).values()];
  const near = findRows(sets, ["gene"], name => name === folded).sort((a, b) => a.rank - b.rank);
  const keys = new Set([folded, ...shownFeatures.map(({name}) => foldCase(name))]);
  const links = findRows(data.tables, ["linked_gene", "peak"], name => keys.has(name));
  const regulators = findRows(data.tables, ["regulator"], name => keys.has(name));
  if (features.length > shownFeatures.length) lines.push([`These are the first of ${formatCount(features.length, "peak")} there.`]);
  if (near.length) lines.push(["Peaks near ", createElement("b", {}, near[0].gene), " are selected for ", ...linkLabels(near)]);
  const isKnown = lines.length > 0;
  const unknown = parseRegion(word) ? " is in no measured peak." : " was not measured, or goes by another name in these data.";
  if (!isKnown) lines.push([createElement("b", {}, word), unknown]);
  return {isKnown, lines, selected: [...selected, ...near], rejected: collect("rejected"), links, regulators};
}

// Return the labels with this name, and those whose name has all words of the query, in full or abbreviated.
function findLabels(query, isFeature) {
  const folded = foldCase(query), words = splitWords(query);
  const isAbbreviation = (short, long) => /^\p{L}{4,}$/u.test(short) && long.startsWith(short);
  const hasWord = (label, word) => label.words.some(own =>
    own === word || (!isFeature && (isAbbreviation(own, word) || isAbbreviation(word, own))));
  const named = labels.filter(label => label.folded === folded);
  const similar = labels.filter(label => label.folded !== folded &&
    (label.folded.includes(folded) || (words.length && words.every(word => hasWord(label, word)))));
  return {named, similar};
}

function findHits(typed) {
  const query = normalizeRegions(typed), folded = foldCase(query), whole = lookUpWord(query);
  const words = [...new Set(query.split(/[\s,;]+/).filter(Boolean))];
  const {named, similar} = findLabels(typed, whole.isKnown);
  const terms = findRows(data.tables.filter(table => !("regulator" in table.values)), ["term", "motif"], name => name.includes(folded));
  const isOtherName = !whole.isKnown && named.length + similar.length + terms.length > 0;
  const byWord = whole.isKnown || isOtherName || words[0] === query ? [] : words.map(lookUpWord);
  const found = byWord.some(word => word.isKnown) ? byWord : [whole], collect = part => found.flatMap(word => word[part]);
  const partial = [name => name !== folded && name.startsWith(folded), name => name.indexOf(folded) > 0]
    .flatMap(test => findRows(sets, ["feature"], test, MAX_PARTIAL_HITS)).slice(0, MAX_PARTIAL_HITS)
    .filter(row => !whole.selected.some(hit => hit.feature === row.feature));

  const lines = isOtherName ? [] : collect("lines"), termCount = new Set(terms.map(row => row.term ?? row.motif)).size;
  if (named.length) lines.push([`“${typed}” is the name of `, ...linkLabels(named)]);
  if (similar.length) lines.push([`“${typed}” matches the name of `, ...linkLabels(similar)]);
  if (termCount) lines.push([`“${typed}” is in the name of ${formatCount(termCount, "enriched term")}.`]);
  if (isOtherName && !named.length && words.length === 1) lines.push(["No feature has exactly this name."]);
  const limitNote = partial.length === MAX_PARTIAL_HITS ? ` (the first ${MAX_PARTIAL_HITS})` : "";
  const tables = [
    ["Where it is selected", collect("selected"), MAX_PARTIAL_HITS],
    ["Where it comes closest without being selected", collect("rejected"), MAX_PARTIAL_HITS],
    ["Links between peaks and genes", collect("links")],
    ["As a transcription factor", collect("regulators")],
    [`Other selected features with “${typed}” in their name${limitNote}`, partial],
    ["Enriched terms", terms],
  ];
  return {lines, tables: tables.filter(([, rows]) => rows.length)};
}

let shownQuery = "", debounceTimer;

function showHits() {
  const query = input.value.trim();
  history.replaceState({query: input.value}, "");
  if (query === shownQuery) return;
  shownQuery = query;
  const {lines, tables} = query ? findHits(query) : {lines: [], tables: []};
  results.querySelector("[role=status]").replaceChildren(...lines.map(line => createElement("p", {}, ...line)));
  document.getElementById("hits").replaceChildren(...tables.flatMap(([heading, rows, firstRowCount]) =>
    [createElement("h3", {}, heading), createTableView(`search ${query}`, rows, {firstRowCount})]));
}

function runSearch() {
  clearTimeout(debounceTimer);
  showHits();
  if (shownQuery) results.scrollIntoView();
}

function restoreSearch() {
  input.value = history.state?.query ?? input.value;
  showHits();
}

input.addEventListener("input", () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(runSearch, DEBOUNCE_MS);
});
input.form.addEventListener("submit", event => {
  event.preventDefault();
  runSearch();
});
results.addEventListener("click", ({target}) => {
  const label = target.hash && document.getElementById(target.hash.slice(1));
  for (const details of label ? label.querySelectorAll("details:has([data-table])") : []) {
    details.open = true;
    fillTable(details);
    // The timeout lets the browser follow the link first.
    setTimeout(() => details.querySelector(".table").revealFeature(target.feature));
  }
});
addEventListener("popstate", restoreSearch);
addEventListener("pageshow", restoreSearch);
restoreSearch();
document.body.dataset.ready = "";
