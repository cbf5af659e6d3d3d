// image_reading.py, as far as a browser goes: upright, in sRGB, and on white. What it would read otherwise is refused.
// Browsers disagree on which files they turn, so the notes that say so are taken out, and the turning is done here.

const SAVE_AGAIN = "save it again as PNG or JPEG";
const DAMAGED = "truncated or damaged; restore or remove it";
const MOST_PIXELS = 300_000_000;
const STRIP_PIXELS = 4_000_000; // A phone's canvas cannot hold a whole photo.
// For each EXIF orientation, where the stored x and y axes point.
const TURNS = {
  1: [1, 0, 0, 1],
  2: [-1, 0, 0, 1],
  3: [-1, 0, 0, -1],
  4: [1, 0, 0, -1],
  5: [0, 1, 1, 0],
  6: [0, 1, -1, 0],
  7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};

const asText = (bytes) => new TextDecoder("latin1").decode(bytes);
const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

async function inflated(bytes, format) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream(format));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// Its `width` and `height` are the upright ones.
async function readImage(file, bitDepth) {
  const { parts, exif, xmp, whyNot = DAMAGED } = await takenApart(file, bitDepth);
  const bitmap = await createImageBitmap(new Blob(parts)).catch(() => Promise.reject(new Error(whyNot)));
  if (bitmap.width * bitmap.height > MOST_PIXELS) throw new Error("past the limit of 300,000,000 pixels; shrink it first");
  const turn = TURNS[exifOrientation(exif) ?? xmp?.match(/tiff:Orientation(?:="|>)(\d)/)?.[1]] ?? TURNS[1];
  const [width, height] = turn[0] ? [bitmap.width, bitmap.height] : [bitmap.height, bitmap.width];
  return { bitmap, turn, width, height };
}

async function takenApart(file, bitDepth) {
  if (!file.size) throw new Error("the file is empty; restore or remove it");
  const start = asText(await file.slice(0, 12).arrayBuffer());
  const reader = [[/^ÿØ/, jpegParts], [/^‰PNG/, pngParts], [/^RIFF....WEBP/s, webpParts]].find(([sign]) => sign.test(start));
  try {
    if (reader) return await reader[1](new Uint8Array(await file.arrayBuffer()), bitDepth);
  } catch (error) {
    throw error instanceof RangeError ? new Error(DAMAGED) : error;
  }
  if (/^(GIF8|BM|....ftypavi)/s.test(start)) return { parts: [file] };
  if (/^....ftyp(he|mif1|msf1)/s.test(start)) return { parts: [file], whyNot: `this browser cannot read HEIC; ${SAVE_AGAIN}` };
  if (/^(II[*+]\0|MM\0[*+])/.test(start)) throw new Error(`a browser cannot read TIFF; ${SAVE_AGAIN}`);
  throw new Error(`not an image that a browser can read; ${SAVE_AGAIN}`);
}

function jpegParts(bytes) {
  const found = { parts: [bytes.subarray(0, 2)] };
  let [at, channels, profile] = [2, 3, null];
  while (bytes[at + 1] !== 0xda) {
    if (at >= bytes.length) throw new Error(DAMAGED);
    if (bytes[at] !== 0xff || bytes[at + 1] === 0xff) {
      at++; // padding
      continue;
    }
    const [marker, end] = [bytes[at + 1], at + 2 + viewOf(bytes).getUint16(at + 2)];
    const body = bytes.subarray(at + 4, end);
    if (marker >= 0xc0 && marker <= 0xc2) channels = body[5];
    if (marker === 0xe2 && asText(body).startsWith("ICC_PROFILE")) profile ??= body.subarray(14);
    if (marker !== 0xe1) found.parts.push(bytes.subarray(at, end));
    else if (asText(body).startsWith("Exif")) found.exif ??= body;
    else found.xmp ??= asText(body);
    at = end;
  }
  // Some browsers show what there is of a file that has lost its end.
  if (!bytes.subarray(at).some((byte, i, scan) => byte === 0xff && scan[i + 1] === 0xd9)) throw new Error(DAMAGED);
  if (channels === 4 && profile) throw new Error(`a browser misreads CMYK with a colour profile; ${SAVE_AGAIN}, in RGB`);
  found.parts.push(bytes.subarray(at));
  return found;
}

async function pngParts(bytes, bitDepth) {
  if (bytes[24] === 16 && bitDepth < 16) {
    throw new Error(`a browser cannot read ${bitDepth}-bit values from a 16-bit file; save it again with 8 bits`);
  }
  const found = { parts: [bytes.subarray(0, 8)] };
  for (let at = 8, kind; kind !== "IEND"; ) {
    const end = at + 12 + viewOf(bytes).getUint32(at);
    const body = bytes.subarray(at + 8, end - 4);
    kind = asText(bytes.subarray(at + 4, at + 8));
    const keyword = /^.(EX|TX)t$/.test(kind) ? asText(body.subarray(0, body.indexOf(0))) : null;
    if (kind === "eXIf") found.exif = body;
    if (keyword === "XML:com.adobe.xmp") found.xmp = asText(body);
    if (keyword === "Raw profile type exif") found.exif ??= await spelledOut(body.subarray(keyword.length + 1), kind);
    // Of the notes on colour, Pillow heeds only a profile.
    if (!["eXIf", "gAMA", "cHRM", "cICP"].includes(kind)) found.parts.push(bytes.subarray(at, end));
    at = end;
  }
  return found;
}

// ImageMagick and GIMP keep EXIF as text: three lines of heading, and then hexadecimal.
async function spelledOut(body, kind) {
  const text = asText(kind === "zTXt" ? await inflated(body.subarray(1), "deflate") : body);
  return Uint8Array.from(text.split("\n").slice(3).join("").match(/\w\w/g) ?? [], (pair) => parseInt(pair, 16));
}

function webpParts(bytes) {
  const found = { parts: [bytes] };
  const length = 8 + viewOf(bytes).getUint32(4, true);
  if (length > bytes.length) throw new Error(DAMAGED);
  for (let at = 12; at + 8 <= length; ) {
    const size = viewOf(bytes).getUint32(at + 4, true);
    const [kind, body] = [asText(bytes.subarray(at, at + 4)), bytes.subarray(at + 8, at + 8 + size)];
    if (kind === "EXIF") found.exif = body.slice();
    if (kind === "XMP ") found.xmp = asText(body);
    if (kind === "EXIF" || kind === "XMP ") body.fill(0);
    at += 8 + size + (size % 2);
  }
  return found;
}

// Undefined if there is none, or if the data is damaged: the picture is then read as it is stored.
function exifOrientation(exif = new Uint8Array()) {
  const tiff = viewOf(asText(exif.subarray(0, 4)) === "Exif" ? exif.subarray(6) : exif);
  if (tiff.byteLength < 8) return undefined;
  const isLittle = tiff.getUint8(0) === 0x49;
  const table = tiff.getUint32(4, isLittle);
  for (let i = 0, at = table + 2; at + 12 <= tiff.byteLength && i < tiff.getUint16(table, isLittle); i++, at += 12) {
    if (tiff.getUint16(at, isLittle) !== 0x0112) continue;
    return tiff.getUint16(at + 2, isLittle) === 4 ? tiff.getUint32(at + 8, isLittle) : tiff.getUint16(at + 8, isLittle);
  }
}

// Each row of the upright picture: its number, and its RGBA values.
function* rowsOf({ bitmap, turn: [a, b, c, d], width, height }) {
  const rows = Math.min(height, 4096, Math.ceil(STRIP_PIXELS / width));
  const context = canvasOf(width, rows);
  for (let top = 0; top < height; top += rows) {
    context.resetTransform();
    context.fillRect(0, 0, width, rows);
    context.setTransform(a, b, c, d, a + c < 0 ? width : 0, (b + d < 0 ? height : 0) - top);
    context.drawImage(bitmap, 0, 0);
    const strip = context.getImageData(0, 0, width, rows).data;
    if (!strip[3]) throw new Error("too large for this browser; shrink it first");
    for (let y = 0; y < Math.min(rows, height - top); y++) yield [top + y, strip.subarray(4 * width * y, 4 * width * (y + 1))];
  }
}

function canvasOf(width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  return Object.assign(context, { fillStyle: "white", imageSmoothingEnabled: false });
}

// Against fingerprinting, a browser may hand back noise or a blank in place of what was drawn.
function requireTrueCanvas() {
  const context = Object.assign(canvasOf(8, 8), { fillStyle: "rgb(10, 100, 200)" });
  context.fillRect(0, 0, 8, 8);
  if (context.getImageData(0, 0, 8, 8).data.some((value, i) => Math.abs(value - [10, 100, 200, 255][i % 4]) > 3)) {
    throw new Error("this browser hides a photo's pixels from the page; allow this site to read canvas data");
  }
}
