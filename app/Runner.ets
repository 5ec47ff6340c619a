// Written by `opulate app`, which replaces this file when it is run again. All models share it.
import { image } from '@kit.ImageKit';
import { resourceManager } from '@kit.LocalizationKit';
import { mindSporeLite } from '@kit.MindSporeLiteKit';

export type Elements = Float32Array | Int32Array | Int16Array | Int8Array | Uint8Array;

export interface Input<T> {
  data: T;
  /** Needed only where the model leaves an extent open. */
  shape?: number[];
}

export class Tensor<T> {
  data: T;
  shape: number[];

  constructor(data: T, shape: number[]) {
    this.data = data;
    this.shape = shape;
  }
}

export interface Category {
  index: number;
  label: string;
  score: number;
}

export interface SelfTest {
  passed: boolean;
  message: string;
}

export interface Port {
  name: string;
  position: number;
  type: string;
  /** -1 is an open extent. */
  shape: number[];
  /** The shape in the self-test, and how far an element may be off; -1 for random numbers. */
  recorded: number[];
  allowed: number;
}

/** An input that is fed from an output, and starts as zeros. */
export interface State {
  input: number;
  output: number;
  shape: number[];
  bytes: number;
}

export interface Spec {
  file: string;
  inputs: Port[];
  outputs: Port[];
  state: State[];
  threads: number;
  precisionMode: string;
  /** Whether the runtime is wrong on a second run, so that each needs a fresh load. */
  reloads: boolean;
  testRuns: number;
}

export class Runner {
  private spec: Spec;
  private resources: resourceManager.ResourceManager;
  private model: mindSporeLite.Model | undefined = undefined;
  private state: Tensor<ArrayBuffer>[];
  /** The last call. Each waits for the one before, since they share the model's tensors. */
  private last: Promise<void> = Promise.resolve();

  private constructor(spec: Spec, resources: resourceManager.ResourceManager) {
    this.spec = spec;
    this.resources = resources;
    this.state = firstState(spec);
  }

  static async load(spec: Spec, resources: resourceManager.ResourceManager): Promise<Runner> {
    const runner = new Runner(spec, resources);
    await runner.loaded();
    return runner;
  }

  run(inputs: Input<ArrayBuffer>[]): Promise<Tensor<ArrayBuffer>[]> {
    return this.inTurn<Tensor<ArrayBuffer>[]>(() => this.step(inputs, this.state));
  }

  reset(): Promise<void> {
    return this.inTurn<void>(async () => {
      this.state = firstState(this.spec);
    });
  }

  async selfTest(): Promise<SelfTest> {
    let problem = '';
    try {
      problem = await this.inTurn<string>(() => this.replay());
    } catch (error) {
      problem = `${error}`;
    }
    const result: SelfTest = { passed: problem === '', message: problem || 'as recorded' };
    return result;
  }

  private inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.last.then(work);
    this.last = result.then(() => {}, () => {});
    return result;
  }

  private async read(suffix: string): Promise<ArrayBuffer> {
    return bytesOf(await this.resources.getRawFileContent(this.spec.file + suffix), false);
  }

  private async loaded(): Promise<mindSporeLite.Model> {
    if (!this.model) {
      const context: mindSporeLite.Context = {
        target: ['cpu'],
        cpu: { threadNum: this.spec.threads, precisionMode: this.spec.precisionMode },
      };
      this.model = await mindSporeLite.loadModelFromBuffer(await this.read('.ms'), context);
    }
    if (!this.model) {
      throw new Error(`MindSpore Lite cannot load ${this.spec.file}.ms`);
    }
    return this.model;
  }

  private async step(inputs: Input<ArrayBuffer>[], state: Tensor<ArrayBuffer>[]): Promise<Tensor<ArrayBuffer>[]> {
    const feeds = new Array<Tensor<ArrayBuffer>>(inputs.length + state.length);
    this.spec.inputs.forEach((port, i) => {
      feeds[port.position] = checked(port, inputs[i]);
    });
    this.spec.state.forEach((pair, i) => {
      feeds[pair.input] = state[i];
    });
    const model = await this.loaded();
    this.model = undefined; // after a failure, the next run loads it afresh
    let tensors = model.getInputs();
    if (tensors.some((tensor, i) => tensor.shape.join() !== feeds[i].shape.join())) {
      if (!model.resize(tensors, feeds.map((x): number[] => x.shape))) {
        throw new Error(`the model cannot take the shapes ${feeds.map((x): string => `[${x.shape}]`)}`);
      }
      tensors = model.getInputs();
    }
    tensors.forEach((tensor, i) => tensor.setData(feeds[i].data));
    const outputs = await model.predict(tensors);
    if (!outputs || outputs.length !== this.spec.outputs.length + state.length) {
      throw new Error('MindSpore Lite failed to run the model');
    }
    // An empty tensor has no data to get.
    const found = outputs.map((y): Tensor<ArrayBuffer> =>
      new Tensor(y.dataSize ? y.getData() : new ArrayBuffer(0), y.shape));
    this.spec.state.forEach((pair, i) => {
      state[i] = found[pair.output];
    });
    this.model = this.spec.reloads ? undefined : model;
    return this.spec.outputs.map((port): Tensor<ArrayBuffer> => found[port.position]);
  }

  /** What is wrong with the outputs for the recorded inputs, or nothing. */
  private async replay(): Promise<string> {
    const recording = await this.read('.test');
    let offset = 0;
    const next = (port: Port): ArrayBuffer => {
      const start = offset;
      const bytes = byteCount(port, port.recorded);
      offset += Math.ceil(bytes / 4) * 4;
      return recording.slice(start, start + bytes);
    };
    const inputs = this.spec.inputs.map((port): Input<ArrayBuffer> => {
      const input: Input<ArrayBuffer> = { data: next(port), shape: port.recorded };
      return input;
    });
    const expected = this.spec.outputs.map((port): Elements => elementsOf(port, next(port)));
    if (offset !== recording.byteLength) {
      return `${this.spec.file}.test is not the recording of this model`;
    }
    const state = firstState(this.spec);
    let found: Tensor<ArrayBuffer>[] = [];
    for (let run = 0; run < this.spec.testRuns; run++) {
      found = await this.step(inputs, state);
    }
    const problems = this.spec.outputs.map((port, i): string => difference(port, found[i], expected[i]));
    return problems.filter((problem) => problem !== '').join('; ');
  }
}

/** A copy, since the run may have to wait its turn. */
export function feed(data: Elements, shape: number[] | undefined): Input<ArrayBuffer> {
  const input: Input<ArrayBuffer> = { data: bytesOf(data, true), shape: shape?.slice() };
  return input;
}

/** The picture's RGBA bytes. An extent of -1 keeps the picture's own. */
export async function rgbaOf(picture: image.PixelMap, height: number, width: number): Promise<Tensor<Uint8Array>> {
  const own = (await picture.getImageInfo()).size;
  const size: image.Size = { height: height < 0 ? own.height : height, width: width < 0 ? own.width : width };
  let bgra = await bgraOf(picture, own);
  if (size.height !== own.height || size.width !== own.width) {
    const options: image.InitializationOptions = {
      size: own, editable: true, pixelFormat: image.PixelMapFormat.RGBA_8888,
    };
    const copy = await image.createPixelMap(bgra, options);
    try {
      await copy.scale(size.width / own.width, size.height / own.height, image.AntiAliasingLevel.MEDIUM);
      bgra = await bgraOf(copy, size);
    } finally {
      await copy.release();
    }
  }
  const bytes = new Uint8Array(bgra);
  for (let i = 0; i < bytes.length; i += 4) {
    const blue = bytes[i];
    bytes[i] = bytes[i + 2];
    bytes[i + 2] = blue;
  }
  return new Tensor(bytes, [1, size.height, size.width, 4]);
}

export function best(scores: Elements, labels: string[], count: number): Category[] {
  const all = labels.map((label, index): Category => {
    const category: Category = { index: index, label: label, score: scores[index] };
    return category;
  });
  return all.sort((a, b) => b.score - a.score).slice(0, count);
}

/** `readPixels` gives this order, whatever the picture's own format is. */
async function bgraOf(picture: image.PixelMap, size: image.Size): Promise<ArrayBuffer> {
  const area: image.PositionArea = {
    pixels: new ArrayBuffer(size.height * size.width * 4),
    offset: 0,
    stride: size.width * 4,
    region: { size: size, x: 0, y: 0 },
  };
  await picture.readPixels(area);
  return area.pixels;
}

function firstState(spec: Spec): Tensor<ArrayBuffer>[] {
  return spec.state.map((pair): Tensor<ArrayBuffer> => new Tensor(new ArrayBuffer(pair.bytes), pair.shape));
}

function bytesOf(data: Elements, copies: boolean): ArrayBuffer {
  const buffer = data.buffer as ArrayBuffer;
  const isWhole = data.byteLength === buffer.byteLength;
  return isWhole && !copies ? buffer : buffer.slice(data.byteOffset, data.byteOffset + data.byteLength);
}

/** `setData` ignores data of the wrong length, and the model would then run on stale values. */
function checked(port: Port, input: Input<ArrayBuffer>): Tensor<ArrayBuffer> {
  const shape = input.shape ?? port.shape;
  const fits = shape.length === port.shape.length &&
    shape.every((n, axis) => Number.isInteger(n) && n > 0 && (port.shape[axis] < 0 || n === port.shape[axis]));
  if (!fits) {
    throw new Error(`input ${port.name} needs a shape that fits [${port.shape}], found [${shape}]`);
  }
  if (input.data.byteLength !== byteCount(port, shape)) {
    throw new Error(`input ${port.name} needs ${byteCount(port, shape)} bytes, found ${input.data.byteLength}`);
  }
  return new Tensor(input.data, shape);
}

function byteCount(port: Port, shape: number[]): number {
  return shape.reduce((count, n) => count * n, elementsOf(port, new ArrayBuffer(0)).BYTES_PER_ELEMENT);
}

function elementsOf(port: Port, data: ArrayBuffer): Elements {
  switch (port.type) {
    case 'float32': return new Float32Array(data);
    case 'int32': return new Int32Array(data);
    case 'int16': return new Int16Array(data);
    case 'int8': return new Int8Array(data);
    case 'bool': return new Uint8Array(data).map((byte) => byte ? 1 : 0); // float16 kernels store 255
    default: return new Uint8Array(data);
  }
}

function difference(port: Port, output: Tensor<ArrayBuffer>, expected: Elements): string {
  const found = elementsOf(port, output.data);
  if (found.length !== expected.length) {
    return `${port.name} has the shape [${output.shape}], not [${port.recorded}]`;
  }
  for (let i = 0; i < found.length && port.allowed >= 0; i++) {
    if (!(Math.abs(found[i] - expected[i]) <= port.allowed)) { // which also catches NaN
      return `element ${i} of ${port.name} is ${found[i]}, not ${expected[i]}`;
    }
  }
  return '';
}
