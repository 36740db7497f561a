// Tables that sort, copy and download. Text enters the page only as text nodes.
const FIRST_ROW_COUNT = 15;

const binaryText = atob(document.getElementById("data").textContent), packed = new Uint8Array(binaryText.length);
for (let index = 0; index < binaryText.length; index++) packed[index] = binaryText.charCodeAt(index);
const data = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const wholeNumbers = new Intl.NumberFormat("en");
const formatCount = (number, noun) => `${wholeNumbers.format(number)} ${noun}${number === 1 ? "" : "s"}`;
const getRow = (table, index) => Object.fromEntries(Object.entries(table.values).map(([name, all]) => [name, all[index]]));

// A spreadsheet would run these as formulas. A plain number, such as the label -1, is harmless.
const escapeFormula = text => /^(?![+-]?[0-9.]*$)\s*[=+@-]|^\t/.test(text) ? `'${text}` : text;

function formatPValue(log10) {
  return log10 >= -3 ? (10 ** log10).toPrecision(2) : (10 ** log10).toExponential(1);
}

const EXPORT_FORMATS = {
  text: escapeFormula,
  flag: value => value ? "yes" : "no",
  count: String,
  number: value => Number(value).toFixed(2).replace("Infinity", "Inf"),
  percent: value => `${(100 * value).toFixed(1)}%`,
  p: formatPValue,
};
const DISPLAY_FORMATS = {
  ...EXPORT_FORMATS,
  text: String,
  count: wholeNumbers.format,
  number: value => Number(value).toFixed(2).replace("Infinity", "∞"),
  p: value => value <= Math.log10(data.minPValue) ? `< ${data.minPValue}` : formatPValue(value),
};
const formatValue = (formats, row, name) => row[name] == null ? "" : formats[data.columns[name].kind](row[name]);

function formatDelimited(names, rows, separator) {
  const quote = text => /["\r\n]/.test(text) || text.includes(separator) ? `"${text.replaceAll('"', '""')}"` : text;
  const lines = [
    names.map(name => data.columns[name].title),
    ...rows.map(row => names.map(name => formatValue(EXPORT_FORMATS, row, name))),
  ];
  return lines.map(cells => `${cells.map(quote).join(separator)}\r\n`).join("");
}

function downloadFile(title, extension, blob) {
  const download = `${title.replace(/[^\p{L}\p{N}+]+/gu, "_").slice(0, 100)}.${extension}`;
  createElement("a", {href: URL.createObjectURL(blob), download}).click();
}

const listColumns = rows => Object.keys(data.columns).filter(name => rows.some(row => name in row));
const listRows = table => Array.from({length: table.listed}, (_, index) => getRow(table, index));
const describeUnlisted = count => `This table leaves out the last ${formatCount(count, "row")}. ` +
  "features.tsv of the run, or rv.io.write_table, has them all.";

// Each table has a title and rows. A last sheet explains the columns.
function downloadWorkbook(title, tables) {
  const sheets = tables.map(({title, rows, unlistedCount}) => {
    const names = listColumns(rows.slice(0, 1000)), note = unlistedCount ? [{[names[0]]: describeUnlisted(unlistedCount)}] : [];
    return {title, columns: Object.fromEntries(names.map(name => [name, data.columns[name]])), rows: [...rows, ...note]};
  });
  const columns = {title: {title: "Column", kind: "text"}, meaning: {title: "Meaning", kind: "text"}};
  const rows = listColumns(sheets.map(sheet => sheet.columns)).map(name => data.columns[name]);
  downloadFile(title, "xlsx", buildWorkbook([...sheets, {title: "About the columns", columns, rows}]));
}

function createLabelLink(row) {
  return createElement("a", {href: `#${row.anchor}`, feature: row.feature}, row.group);
}

// Sorting starts from the rows' first order, so ties stay in the order of rank. Missing values come last.
function sortRows(rows, name, sign) {
  const compare = data.columns[name].kind === "text"
    ? new Intl.Collator(undefined, {numeric: true}).compare
    : (a, b) => Number(a) - Number(b) || 0;
  return [...rows].sort((a, b) => (a[name] == null) - (b[name] == null) || sign * compare(a[name], b[name]));
}

function createBodyRow(names, row) {
  const cells = names.map((name, index) => {
    const cell = index ? createElement("td") : createElement("th", {scope: "row"});
    const text = formatValue(DISPLAY_FORMATS, row, name);
    if (data.columns[name].kind !== "text") return Object.assign(cell, {textContent: text});
    const content = name === "group" && row.anchor ? createLabelLink(row) : text;
    cell.className = name === "reason" ? "text wrapped" : "text";
    cell.append(createElement("span", {title: text}, content));
    return cell;
  });
  return createElement("tr", {}, ...cells);
}

function createTableView(title, rows, {unlistedCount = 0, firstRowCount = FIRST_ROW_COUNT, findUnlisted} = {}) {
  const names = listColumns(rows);
  const body = createElement("tbody"), message = createElement("span", {className: "quiet", ariaLive: "polite"});
  let ordered = rows, isExpanded = false, hit;

  function draw(printing = false) {
    const lines = new DocumentFragment();
    const visible = new Set(isExpanded || printing ? ordered : ordered.slice(0, firstRowCount));
    for (const row of hit ? visible.add(hit) : visible) {
      lines.append(Object.assign(createBodyRow(names, row), {className: row === hit ? "hit" : ""}));
    }
    body.replaceChildren(lines);
    expandButton.textContent = isExpanded ? `Show ${firstRowCount} rows` : `Show all ${formatCount(rows.length, "row")}`;
  }

  function sortBy(name, header) {
    const largestFirst = !["text", "p"].includes(data.columns[name].kind) && name !== "rank";
    const descending = header.ariaSort ? header.ariaSort === "ascending" : largestFirst;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    ordered = sortRows(rows, name, descending ? -1 : 1);
    draw();
    scroller.scrollTop = 0;
    header.scrollIntoView({block: "nearest", inline: "nearest"});
  }

  // Highlight a feature's row. A row beyond the visible ones is shown after them.
  function revealFeature(feature) {
    hit = feature && (rows.find(row => row.feature === feature) ?? findUnlisted?.(feature));
    draw();
    body.querySelector(".hit")?.scrollIntoView({block: "center"});
  }

  function downloadText() {
    // Excel reads UTF-8 only after a byte order mark.
    downloadFile(title, "csv", new Blob(["\ufeff", formatDelimited(names, ordered, ",")], {type: "text/csv"}));
  }

  async function copy() {
    try {
      await navigator.clipboard.writeText(formatDelimited(names, ordered, "\t"));
      message.textContent = `Copied ${formatCount(rows.length, "row")}.`;
    } catch {
      message.textContent = "The browser does not allow copying here. Download the table instead.";
    }
  }

  const headers = names.map(name => {
    const {title, kind, meaning} = data.columns[name];
    const header = createElement("th", {scope: "col", className: kind === "text" ? "text" : ""});
    header.append(createElement("button", {title: meaning, onclick: () => sortBy(name, header)}, title));
    return header;
  });
  const expandButton = createElement("button", {hidden: rows.length <= firstRowCount, onclick: () => { isExpanded = !isExpanded; draw(); }});
  const table = createElement("table", {ariaLabel: title}, createElement("thead", {}, createElement("tr", {}, ...headers)), body);
  const scroller = createElement("div", {className: "rows", tabIndex: 0}, table);
  const view = createElement("div", {className: "table", draw, revealFeature},
    scroller,
    createElement("p", {className: "tools"},
      expandButton,
      createElement("button", {onclick: copy}, "Copy"),
      createElement("button", {onclick: () => downloadWorkbook(title, [{title, rows: ordered, unlistedCount}])}, "Excel workbook"),
      createElement("button", {onclick: downloadText, title: "A spreadsheet reads SEPT7 in this file as a date."}, "Download CSV"),
      message));
  if (unlistedCount) view.append(createElement("p", {className: "quiet"}, describeUnlisted(unlistedCount)));
  draw();
  return view;
}

function fillTable(details) {
  const container = details.querySelector("[data-table]");
  if (!details.open || !container || container.firstChild) return;
  const table = data.tables[container.dataset.table];
  const findUnlisted = feature => {
    const index = table.values.feature?.indexOf(feature);
    return index >= 0 ? getRow(table, index) : undefined;
  };
  container.append(createTableView(table.name, listRows(table), {unlistedCount: table.length - table.listed, findUnlisted}));
}

Object.assign(document.getElementById("workbook"), {
  hidden: false,
  onclick: () => downloadWorkbook(document.title, data.tables.filter(table => table.length).map(
    table => ({title: table.name, rows: listRows(table), unlistedCount: table.length - table.listed}))),
});

for (const details of document.querySelectorAll("details")) {
  details.addEventListener("toggle", () => fillTable(details));
  fillTable(details);
}

for (const button of document.querySelectorAll(".open-all")) {
  const all = [...button.closest(".labels").querySelectorAll("details:has([data-table])")];
  button.hidden = all.length < 2;
  button.addEventListener("click", () => {
    const open = button.textContent.startsWith("Open");
    for (const details of all) details.open = open;
    button.textContent = `${open ? "Close" : "Open"} all tables`;
  });
}

function drawOpenTables(printing) {
  for (const view of document.querySelectorAll("details[open] .table, #hits .table")) view.draw(printing);
}
addEventListener("beforeprint", () => drawOpenTables(true));
addEventListener("afterprint", () => drawOpenTables(false));
