// Stand-ins for the three kits, with the habits of OpenHarmony's own: data of the wrong length is
// ignored, an input of open shape cannot be resized, and a failed run gives no outputs.
const { execFileSync } = require('child_process');
const fs = require('fs');
const Module = require('module');
const path = require('path');

const own = (bytes) => new Uint8Array(bytes).buffer;

function tensor(shape, width, data) {
  const dataSize = shape.some((n) => n < 0) ? 0 : shape.reduce((a, b) => a * b, width);
  data = data ?? new ArrayBuffer(dataSize);
  return {
    shape, dataSize,
    getData: () => (dataSize ? data.slice(0) : undefined),
    setData(given) { data = given.byteLength === dataSize ? given.slice(0) : data; },
  };
}

async function loadModelFromBuffer(file, context) {
  const ask = (inputs) => JSON.parse(execFileSync(process.env.PYTHON, [path.join(__dirname, 'device.py')], {
    input: JSON.stringify({ file: Buffer.from(file).toString('base64'), ...context.cpu, inputs }),
    maxBuffer: Infinity,
  }));
  const ports = ask(null);
  return {
    getInputs: () => ports.map((port) => tensor(port.shape, port.width)),
    resize(inputs, shapes) {
      if (inputs.some((x) => !x.getData())) return false;
      ports.forEach((port, i) => { port.shape = shapes[i]; });
      return true;
    },
    async predict(inputs) {
      const outputs = ask(inputs.map((x) => ({ shape: x.shape, data: Buffer.from(x.getData()).toString('base64') })));
      return outputs.map((y) => tensor(y.shape, y.width, own(Buffer.from(y.data, 'base64'))));
    },
  };
}

async function createPixelMap(bgra, { size }) {
  let pixels = new Uint32Array(bgra.slice(0));
  return {
    getImageInfo: async () => ({ size }),
    async readPixels(area) { new Uint32Array(area.pixels).set(pixels); },
    async scale(x, y) {
      const [width, height] = [Math.round(size.width * x), Math.round(size.height * y)];
      const at = (i) => Math.floor(Math.floor(i / width) / y) * size.width + Math.floor((i % width) / x);
      pixels = Uint32Array.from({ length: width * height }, (_, i) => pixels[at(i)]);
      size = { width, height };
    },
    async release() {},
  };
}

const kits = {
  '@kit.MindSporeLiteKit': { mindSporeLite: { loadModelFromBuffer } },
  '@kit.ImageKit': { image: { createPixelMap, PixelMapFormat: {}, AntiAliasingLevel: {} } },
};
const load = Module._load;
Module._load = (name, ...rest) => kits[name] ?? load(name, ...rest);

exports.createPixelMap = createPixelMap;
exports.resources = { getRawFileContent: async (name) => fs.readFileSync(`src/main/resources/rawfile/${name}`) };
