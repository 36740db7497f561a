// An Excel workbook (ECMA-376) from the page's tables. Unlike a text file, it keeps a gene such as SEPT7 as text.
const SCHEMAS = "http://schemas.openxmlformats.org";
const SHEET_NAMESPACE = `xmlns="${SCHEMAS}/spreadsheetml/2006/main"`;
const RELATIONSHIPS = `${SCHEMAS}/officeDocument/2006/relationships`;
const CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml";
const NUMBER_FORMATS = {count: 0, text: 49, flag: 49, number: 2, percent: 10, p: 11}; // Excel's built-in ids
const MAX_SHEET_TITLE_LENGTH = 31;

const CRC_TABLE = Uint32Array.from({length: 256}, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});

function computeCrc32(bytes) {
  let crc = -1;
  for (const byte of bytes) crc = CRC_TABLE[(crc ^ byte) & 255] ^ (crc >>> 8);
  return ~crc;
}

// Return a zip archive of uncompressed texts. The headers are written as little-endian 16-bit words.
function buildZip(files) {
  const encoder = new TextEncoder(), entries = [], directory = [], split = value => [value, value >>> 16];
  let offset = 0, directorySize = 0;
  for (const [path, text] of Object.entries(files)) {
    const name = encoder.encode(path), bytes = encoder.encode(text), size = split(bytes.length);
    const header = [20, 0, 0, 0, 33, ...split(computeCrc32(bytes)), ...size, ...size, name.length, 0];
    entries.push(Uint16Array.of(0x4b50, 0x0403, ...header), name, bytes);
    directory.push(Uint16Array.of(0x4b50, 0x0201, 20, ...header, 0, 0, 0, 0, 0, ...split(offset)), name);
    offset += 30 + name.length + bytes.length;
    directorySize += 46 + name.length;
  }
  const count = directory.length / 2;
  const end = Uint16Array.of(0x4b50, 0x0605, 0, 0, count, count, ...split(directorySize), ...split(offset), 0);
  return new Blob([...entries, ...directory, end], {type: `${CONTENT_TYPE}.sheet`});
}

const escapeXml = text => text.replace(/[\0-\x08\x0b-\x1f\ufffe\uffff]/g, " ")
  .replace(/[&<>"]/g, character => `&#${character.charCodeAt(0)};`);

function buildSheetCell(value, kind) {
  if (value == null) return "<c/>";
  if (kind === "flag") value = value ? "yes" : "no";
  const style = Object.keys(NUMBER_FORMATS).indexOf(kind);
  if (typeof value === "number") return `<c s="${style}"><v>${kind === "p" ? 10 ** value : value}</v></c>`;
  return `<c s="${style}" t="inlineStr"><is><t xml:space="preserve">${escapeXml(value)}</t></is></c>`;
}

// `columns` maps the keys of `rows` to a title and a kind.
function buildSheet({columns, rows}) {
  const entries = Object.entries(columns);
  const lines = [
    entries.map(([, {title}]) => buildSheetCell(title, "text")),
    ...rows.map(row => entries.map(([name, {kind}]) => buildSheetCell(row[name], kind))),
  ];
  return `<worksheet ${SHEET_NAMESPACE}><sheetViews><sheetView workbookViewId="0">` +
    `<pane ySplit="1" topLeftCell="A2" state="frozen"/></sheetView></sheetViews>` +
    `<cols><col min="1" max="${entries.length}" width="24" customWidth="1"/></cols>` +
    `<sheetData>${lines.map(cells => `<row>${cells.join("")}</row>`).join("")}</sheetData></worksheet>`;
}

// Each sheet has a title, columns and rows. Titles that Excel would reject, or that repeat, are changed.
function buildWorkbook(sheets) {
  const usedTitles = new Set(["history"]), paths = sheets.map((_, index) => `worksheets/sheet${index + 1}.xml`);
  const sheetTags = sheets.map(({title}, index) => {
    const plain = title.replace(/[[\]:*?/\\'\0-\x1f\ud800-\udfff]/g, "_") || "_", suffix = ` (${index + 1})`;
    let name = plain.slice(0, MAX_SHEET_TITLE_LENGTH);
    if (usedTitles.has(name.toLowerCase())) name = plain.slice(0, MAX_SHEET_TITLE_LENGTH - suffix.length) + suffix;
    usedTitles.add(name.toLowerCase());
    return `<sheet name="${escapeXml(name)}" sheetId="${index + 1}" r:id="r${index}"/>`;
  });
  const relate = targets => `<Relationships xmlns="${SCHEMAS}/package/2006/relationships">${targets.map(
    ([type, path], index) => `<Relationship Id="r${index}" Type="${RELATIONSHIPS}/${type}" Target="${path}"/>`,
  ).join("")}</Relationships>`;
  const parts = [...paths.map(path => ["worksheet", path]), ["styles", "styles.xml"]];
  const overrides = [["sheet.main", "workbook.xml"], ...parts]
    .map(([type, path]) => `<Override PartName="/xl/${path}" ContentType="${CONTENT_TYPE}.${type}+xml"/>`);
  const formats = Object.values(NUMBER_FORMATS).map(id => `<xf numFmtId="${id}" xfId="0" applyNumberFormat="1"/>`);
  return buildZip({
    "[Content_Types].xml": `<Types xmlns="${SCHEMAS}/package/2006/content-types"><Default Extension="rels" ` +
      `ContentType="application/vnd.openxmlformats-package.relationships+xml"/>${overrides.join("")}</Types>`,
    "_rels/.rels": relate([["officeDocument", "xl/workbook.xml"]]),
    "xl/_rels/workbook.xml.rels": relate(parts),
    "xl/workbook.xml": `<workbook ${SHEET_NAMESPACE} xmlns:r="${RELATIONSHIPS}"><bookViews><workbookView/></bookViews>` +
      `<sheets>${sheetTags.join("")}</sheets></workbook>`,
    "xl/styles.xml": `<styleSheet ${SHEET_NAMESPACE}><fonts><font><sz val="11"/><name val="Calibri"/></font></fonts>` +
      `<fills><fill><patternFill patternType="none"/></fill></fills><borders><border/></borders>` +
      `<cellStyleXfs><xf/></cellStyleXfs><cellXfs>${formats.join("")}</cellXfs>` +
      `<cellStyles><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>`,
    ...Object.fromEntries(sheets.map((sheet, index) => [`xl/${paths[index]}`, buildSheet(sheet)])),
  });
}
