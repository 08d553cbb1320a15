{{ mark }} It needs WebGPU, and the .wgsl files and weights.bin that lie beside it.
//
//   import { load } from "./model.js";
//   const model = await load();
//   const outputs = await model.run({ name: { data: [1, 2, 3], shape: [1, 3] } });

const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  float32: Float32Array,
  float16: Uint16Array, bfloat16: Uint16Array, // as their bits
};

const MOST_PENDING = 4096; // steps of a loop that wait for one submission

const floor_div = (a, b) => Math.floor(a / Math.max(b, 1));
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const words = (bytes) => Math.ceil(bytes / 4) * 4;
const denseStrides = (shape) => shape.map((_, dim) => product(shape.slice(dim + 1)));

/** Fetches the kernels and the weights. `device` is a GPUDevice to share, and `base` the address of the folder. */
export async function load({ device, base = import.meta.url } = {}) {
  let adapter = null;
  if (!device) {
    if (!globalThis.navigator?.gpu) {
      throw new Error("This browser has no WebGPU, or hides it because the page is not from https or localhost.");
    }
    adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
    if (!adapter) throw new Error("This browser has WebGPU, but offers no adapter for this machine's GPU.");
    const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
    device = await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
  }
  const fetched = async (name) => {
    const response = await fetch(new URL(name, new URL(base, import.meta.url)));
    if (!response.ok) throw new Error(`${name} could not be fetched: ${response.status} ${response.statusText}`);
    return response;
  };
  const texts = ["prelude", ...Array.from({ length: MODEL.libraries }, (_, number) => `kernels${number}`)];
  const [weights, prelude, ...libraries] = await Promise.all([
    fetched("weights.bin").then((response) => response.arrayBuffer()),
    ...texts.map(async (name) => (await fetched(`${name}.wgsl`)).text()),
  ]);
  const model = new Model(device, adapter !== null);
  await model.prepare(libraries.map((source) => prelude + source), weights);
  return model;
}

class Model {
  #device; #ownsDevice; #layouts = new Map(); #pipelines = new Map(); #buffers = new Map(); #latest = null;
  #queue = Promise.resolve(); #typical = [];

  constructor(device, ownsDevice) {
    [this.#device, this.#ownsDevice] = [device, ownsDevice];
    for (const { number, typical } of MODEL.symbols) this.#typical[number] = typical;
    const { shapes, results } = sized(this.#typical);
    /** The name, the type and a typical shape of each. */
    this.inputs = MODEL.inputs.map(({ name, dtype }, at) => ({ name, dtype, shape: shapes[at] }));
    this.outputs = MODEL.outputs.map(({ name, dtype }, at) => ({ name, dtype, shape: results[at].shape }));
  }

  async prepare(sources, weights) {
    const device = this.#device, { calls } = sized(this.#typical);
    const needed = Object.values(MODEL.weights).reduce((total, [, bytes]) => total + bytes, 0);
    if (weights.byteLength !== needed) throw new Error(`weights.bin has ${weights.byteLength} bytes, not ${needed}.`);
    await this.#reported(async () => {
      const modules = sources.map((code) => device.createShaderModule({ code }));
      const distinct = new Map(calls.map((call) => [`${call.library} ${call.name}`, call]));
      await Promise.all([...distinct].map(async ([key, call]) => {
        const count = call.args.length - call.bundle.length + (call.bundle.length ? 2 : 1);
        const bindGroupLayouts = [this.#layout(count, "storage"), this.#layout(2, "uniform")];
        this.#pipelines.set(key, await device.createComputePipelineAsync({
          layout: device.createPipelineLayout({ bindGroupLayouts }),
          compute: { module: modules[call.library], entryPoint: call.name },
        }));
      }));
      for (const [place, [offset, bytes]] of Object.entries(MODEL.weights)) {
        device.queue.writeBuffer(this.#buffer(place, bytes), 0, weights, offset, bytes);
      }
      const once = calls.filter((call) => call.once), later = calls.filter((call) => !call.once);
      await this.#submit(this.#steps(once, []), []);
      // What only the folding of the weights has read is not needed again.
      const kept = new Set(later.flatMap((call) => call.args.map(([place]) => place)));
      for (const place of Object.keys(MODEL.weights).filter((place) => !kept.has(place))) this.#release(place);
    });
  }

  /** Takes `{data, shape}` for each input by its name, and gives the same for each output. Calls take turns. */
  run(feeds) {
    const result = this.#queue.then(() => this.#reported(() => this.#run(feeds)));
    this.#queue = result.catch(() => {});
    return result;
  }

  destroy() {
    for (const place of [...this.#buffers.keys()]) this.#release(place);
    if (this.#ownsDevice) this.#device.destroy();
  }

  async #run(feeds) {
    const { values, plan } = solved(feeds);
    const arrays = MODEL.inputs.map((input, at) => inMemoryOrder(input, feeds[input.name].data, plan.shapes[at]));
    if (this.#latest?.key !== String(values)) {
      this.#latest = null; // Its buffers may be replaced before an error.
      this.#latest = { key: String(values), steps: this.#steps(plan.calls.filter((call) => !call.once), values) };
    }
    MODEL.inputs.forEach(({ place }, at) => {
      const bytes = new Uint8Array(words(arrays[at].byteLength));
      bytes.set(new Uint8Array(arrays[at].buffer, arrays[at].byteOffset, arrays[at].byteLength));
      if (this.#buffers.has(place)) this.#device.queue.writeBuffer(this.#buffers.get(place), 0, bytes);
    });
    const wanted = MODEL.outputs.map(({ place, dtype }, at) => {
      const { shape, strides, offset } = plan.results[at];
      const last = shape.reduce((end, size, dim) => end + (size - 1) * Math.max(strides[dim], 0), offset);
      return [place, product(shape) ? (last + 1) * ARRAYS[dtype].BYTES_PER_ELEMENT : 0];
    });
    const pending = [], { steps } = this.#latest;
    await this.#follow(steps, plan.loops, 0, steps.length, pending);
    const read = await this.#submit(pending, wanted);
    return Object.fromEntries(MODEL.outputs.map(({ name, dtype }, at) => {
      const { shape, strides, offset } = plan.results[at];
      return [name, { data: gathered(new ARRAYS[dtype](read[at]), shape, strides, offset), shape }];
    }));
  }

  /** Adds the steps from `at` up to `end` to `pending`, with their loops. Reading a condition submits those so far. */
  async #follow(steps, loops, at, end, pending) {
    for (const [number, loop] of loops.entries()) {
      if (loop.first < at || loop.first >= end) continue;
      pending.push(...steps.slice(at, loop.first));
      for (let turn = 0; turn < (loop.count ?? Infinity); turn++) {
        if (loop.condition) {
          const [going] = await this.#submit(pending.splice(0), [[loop.condition, 1]]);
          if (!new Uint8Array(going)[0]) break;
        } else if (pending.length > MOST_PENDING) {
          await this.#submit(pending.splice(0), []);
        }
        await this.#follow(steps, loops.slice(number + 1), loop.first, loop.end, pending);
      }
      at = loop.end;
    }
    pending.push(...steps.slice(at, end));
  }

  /** The buffer that holds a place, and its offset there. Tensors overlap in the arena only to save memory. */
  #locate(place) {
    const inOneArena = MODEL.arena <= this.#device.limits.maxBufferSize;
    return inOneArena && place.startsWith("arena") ? ["arena", Number(place.slice(6))] : [place, 0];
  }

  /** For each call, a function that encodes it. All buffers grow first, since a binding holds on to one. */
  #steps(calls, values) {
    const locate = (place) => this.#locate(place);
    const bundleBytes = ({ args, bundle }) => (bundle.length ? bundle.at(-1) + args.at(-1)[1] : 0);
    for (const call of calls) {
      this.#check(Math.max(bundleBytes(call), ...call.args.map(([, bytes]) => bytes)));
      for (const [place, bytes] of call.args) if (bytes) this.#buffer(locate(place)[0], locate(place)[1] + bytes);
      this.#buffer("bundle", bundleBytes(call));
    }
    const uniforms = new Map();
    return calls.map((call) => {
      if (!call.groups) return () => {};
      // An empty tensor still needs room for an element, in a binding that overlaps no other.
      const range = (key, offset, bytes, number) =>
        bytes ? { buffer: this.#buffers.get(key), offset, size: words(bytes) } : { buffer: this.#buffer(`empty ${number}`) };
      const ranges = call.args.map(([place, bytes], number) => range(...locate(place), bytes, number));
      const own = ranges.length - call.bundle.length;
      const bundle = call.bundle.length ? [range("bundle", 0, bundleBytes(call), own)] : [];
      const storage = this.#group([...ranges.slice(0, own), ...bundle, { buffer: this.#buffer("faults") }], "storage");
      const key = String(call.symbols);
      if (!uniforms.has(key)) uniforms.set(key, this.#uniforms(call.symbols.map((number) => values[number])));
      const parts = call.bundle.map((offset, at) => ({ ...ranges[own + at], to: offset, written: call.args[own + at][2] }));
      const copies = parts.filter(({ size }) => size), { gridWidth } = MODEL.limits;
      return (encoder) => {
        // Outputs are copied into the bundle too, since a kernel may write only some of their elements.
        for (const x of copies) encoder.copyBufferToBuffer(x.buffer, x.offset, bundle[0].buffer, x.to, x.size);
        const pass = encoder.beginComputePass();
        pass.setPipeline(this.#pipelines.get(`${call.library} ${call.name}`));
        pass.setBindGroup(0, storage);
        pass.setBindGroup(1, uniforms.get(key));
        pass.dispatchWorkgroups(Math.min(call.groups, gridWidth), Math.ceil(call.groups / gridWidth));
        pass.end();
        for (const x of copies.filter(({ written }) => written)) {
          encoder.copyBufferToBuffer(bundle[0].buffer, x.to, x.buffer, x.offset, x.size);
        }
      };
    });
  }

  #check(bytes) {
    const { limits } = this.#device, most = Math.min(limits.maxStorageBufferBindingSize, limits.maxBufferSize);
    if (bytes > most) throw new RangeError(`A tensor of ${bytes} bytes is too large: this GPU binds at most ${most}.`);
  }

  /** Runs the steps, raises a kernel's fault, and gives the first bytes of each wanted place. */
  async #submit(steps, wanted) {
    const device = this.#device, encoder = device.createCommandEncoder();
    encoder.clearBuffer(this.#buffer("faults"));
    for (const step of steps) step(encoder);
    const copies = [["faults", 4], ...wanted].map(([place, bytes]) => {
      const size = Math.ceil(bytes / 8) * 8, usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
      const copy = device.createBuffer({ size, usage });
      const [key, offset] = this.#locate(place);
      if (bytes) encoder.copyBufferToBuffer(this.#buffers.get(key), offset, copy, 0, words(bytes));
      return copy;
    });
    device.queue.submit([encoder.finish()]);
    const [faults, ...read] = await Promise.all(copies.map(async (copy) => {
      await copy.mapAsync(GPUMapMode.READ);
      const data = copy.getMappedRange().slice(0);
      copy.destroy();
      return data;
    }));
    const [bits] = new Uint32Array(faults);
    if (bits) throw new RangeError(bits & 1 ? "An index is out of range." : "An integer is divided by zero.");
    return read;
  }

  /** WebGPU reports most errors only to whoever asks, and they explain any exception that followed from them. */
  async #reported(work) {
    for (const filter of ["out-of-memory", "validation"]) this.#device.pushErrorScope(filter);
    const [outcome] = await Promise.allSettled([work()]);
    const errors = await Promise.all([this.#device.popErrorScope(), this.#device.popErrorScope()]);
    const error = errors[1] ?? errors[0];
    if (error) throw new Error(`WebGPU failed: ${error.message}`);
    if (outcome.status === "rejected") throw outcome.reason;
    return outcome.value;
  }

  #buffer(key, bytes = 0) {
    if (!(this.#buffers.get(key)?.size >= bytes)) {
      this.#release(key);
      const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
      this.#buffers.set(key, this.#device.createBuffer({ size: Math.max(words(bytes), 16), usage }));
    }
    return this.#buffers.get(key);
  }

  #release(key) {
    this.#buffers.get(key)?.destroy();
    this.#buffers.delete(key);
  }

  /** The kernels need zeros that the shader compiler cannot see, and the values of their symbols. */
  #uniforms(values) {
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const [zeros, sizes] = [16, 4 * MODEL.limits.symbols].map((size) => this.#device.createBuffer({ size, usage }));
    this.#device.queue.writeBuffer(sizes, 0, new Int32Array(values));
    return this.#group([{ buffer: zeros }, { buffer: sizes }], "uniform");
  }

  #group(resources, type) {
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    return this.#device.createBindGroup({ layout: this.#layout(entries.length, type), entries });
  }

  #layout(count, type) {
    if (!this.#layouts.has(count + type)) {
      const entry = (_, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } });
      const entries = Array.from({ length: count }, entry);
      this.#layouts.set(count + type, this.#device.createBindGroupLayout({ entries }));
    }
    return this.#layouts.get(count + type);
  }
}

/** The value of each symbol for these inputs, and the plan at those values. */
function solved(feeds) {
  const names = MODEL.inputs.map(({ name }) => name), values = [];
  for (const name of Object.keys(feeds ?? {})) {
    if (!names.includes(name)) throw new TypeError(`The model has no input "${name}". It has ${names.join(", ")}.`);
  }
  for (const name of names) {
    if (!feeds?.[name]?.data || !feeds[name].shape) throw new TypeError(`Input "${name}" needs its data and its shape.`);
  }
  for (const { number, name, typical, least, most, dim: [input, dim, factor, offset] } of MODEL.symbols) {
    const value = (values[number] = floor_div((feeds[names[input]].shape[dim] ?? typical * factor + offset) - offset, factor));
    if (!(least <= value && value <= most)) throw new RangeError(`${name} is ${value}, outside ${least} to ${most}.`);
  }
  const plan = sized(values);
  names.forEach((name, at) => {
    const { data, shape } = feeds[name], wanted = plan.shapes[at];
    if (String(shape) !== String(wanted)) throw new RangeError(`Input "${name}" has shape [${shape}], not [${wanted}].`);
    if (data.length !== product(wanted)) {
      throw new RangeError(`Input "${name}" has ${data.length} elements, and its shape needs ${product(wanted)}.`);
    }
  });
  if (plan.guards.some((x) => x < 0)) throw new RangeError("The model does not serve inputs of these shapes.");
  return { values, plan };
}

function inMemoryOrder({ name, dtype, order }, data, shape) {
  const Type = ARRAYS[dtype];
  if (!(data instanceof Type) && (Type === Uint16Array || ArrayBuffer.isView(data))) {
    throw new TypeError(`Input "${name}" is ${dtype}, so its data must be a ${Type.name}.`);
  }
  const array = data instanceof Type ? data : Type.from(data, dtype === "int64" ? BigInt : Number);
  const strides = denseStrides(shape);
  return gathered(array, order.map((dim) => shape[dim]), order.map((dim) => strides[dim]), 0);
}

/** The elements of a strided view, in row-major order. */
function gathered(array, shape, strides, offset) {
  const count = product(shape), dense = denseStrides(shape);
  if (strides.every((stride, dim) => stride === dense[dim])) return array.subarray(offset, offset + count);
  const place = (n) => shape.reduce((at, size, dim) => at + (Math.floor(n / dense[dim]) % size) * strides[dim], offset);
  return array.constructor.from({ length: count }, (_, n) => array[place(n)]);
}

const MODEL = {{ model }};

const sized = ([{{ symbols }}]) => ({{ sized }});
