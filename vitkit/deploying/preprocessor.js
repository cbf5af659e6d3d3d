// preprocessor.py, with Pillow's resampling. A canvas scales in a way of its own, which costs accuracy.

const sinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));
const cubic = (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2);
const FILTERS = {
  box: { reach: 0.5, weigh: (x) => Number(x > -0.5 && x <= 0.5) },
  bilinear: { reach: 1, weigh: (x) => 1 - Math.abs(x) },
  hamming: { reach: 1, weigh: (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x)) },
  bicubic: { reach: 2, weigh: (x) => cubic(Math.abs(x)) },
  lanczos: { reach: 3, weigh: (x) => sinc(x) * sinc(x / 3) },
};

// (3, height, width) values in 0-255. For a grey model, the three channels are alike.
async function pixelsOf(file, processor) {
  const picture = await readImage(file, processor.bitDepth);
  try {
    return preprocessed(picture, processor);
  } finally {
    picture.bitmap.close();
  }
}

function preprocessed(picture, processor) {
  const [height, width] = processor.output;
  const resized = resizedSize(picture, processor.size);
  if (!processor.crops && (resized.width !== width || resized.height !== height)) {
    throw new Error(`this model takes only images of ${width}x${height}; resize it first`);
  }
  const across = taps(picture.width, resized.width, width, processor);
  const down = taps(picture.height, resized.height, height, processor);

  const narrowed = new Uint8ClampedArray(3 * picture.height * width); // (3, the picture's height, width)
  for (const [y, rgba] of rowsOf(picture)) {
    if (processor.isGrey) makeGrey(rgba);
    for (let channel = 0; channel < 3; channel++) {
      const row = (channel * picture.height + y) * width;
      for (let x = 0; x < width; x++) narrowed[row + x] = blend(rgba, channel, 4, across[x]);
    }
  }
  const pixels = new Uint8ClampedArray(3 * height * width);
  for (let channel = 0; channel < 3; channel++) {
    for (let y = 0; y < height; y++) {
      const [plane, row] = [channel * picture.height * width, (channel * height + y) * width];
      for (let x = 0; x < width; x++) pixels[row + x] = blend(narrowed, plane + x, width, down[y]);
    }
  }
  return pixels;
}

function resizedSize({ width, height }, size) {
  const each = (resize) => ({ width: Math.max(1, Math.floor(resize(width))), height: Math.max(1, Math.floor(resize(height))) });
  if (size?.shortest_edge) return each((side) => (size.shortest_edge * side) / Math.min(width, height));
  if (size?.max_height) return each((side) => side * Math.min(size.max_height / height, size.max_width / width));
  return size ?? { width, height };
}

// Along one side: for each of the `kept` pixels, the first that it is blended from, and their weights.
// One that lies outside the picture has none, and so is black.
function taps(length, resized, kept, processor) {
  const scale = length / resized;
  const start = cropStart((resized - kept) / 2, processor);
  return Array.from({ length: kept }, (_, index) => {
    if (start + index < 0 || start + index >= resized) return { first: 0, weights: new Float64Array() };
    const centre = (start + index + 0.5) * scale;
    if (processor.filter === "nearest") return { first: Math.floor(centre), weights: Float64Array.of(1) };
    const [{ reach, weigh }, stretch] = [FILTERS[processor.filter], Math.max(scale, 1)];
    const first = Math.max(0, Math.round(centre - reach * stretch));
    const end = Math.min(length, Math.round(centre + reach * stretch));
    const weights = Float64Array.from({ length: end - first }, (_, i) => weigh((first + i + 0.5 - centre) / stretch));
    const sum = weights.reduce((a, b) => a + b);
    return { first, weights: weights.map((weight) => weight / sum) };
  });
}

function cropStart(margin, { roundsCrop, size }) {
  if (roundsCrop) return Number.isInteger(margin) ? margin : 2 * Math.round(margin / 2); // Python rounds to even.
  return size?.max_height ? Math.trunc(margin) : Math.floor(margin);
}

function blend(values, start, stride, { first, weights }) {
  let sum = 0.5;
  for (let i = 0; i < weights.length; i++) sum += weights[i] * values[start + (first + i) * stride];
  return Math.floor(sum);
}

function makeGrey(rgba) {
  for (let i = 0; i < rgba.length; i += 4) {
    rgba[i] = rgba[i + 1] = rgba[i + 2] = 0.299 * rgba[i] + 0.587 * rgba[i + 1] + 0.114 * rgba[i + 2];
  }
}
