// Runs each case of a JSON file on onnxruntime-web's WebAssembly build, and prints what is served.
const fs = require("fs");
const ort = require("onnxruntime-web");

const ARRAYS = {
  float32: (values) => Float32Array.from(values),
  int64: (values) => BigInt64Array.from(values, BigInt),
};

async function main() {
  ort.env.wasm.numThreads = 1;
  const served = [];
  for (const { model, runs } of JSON.parse(fs.readFileSync(process.argv[2]))) {
    const options = { executionProviders: ["wasm"] };
    const session = await ort.InferenceSession.create(fs.readFileSync(model), options);
    for (const inputs of runs) {
      const feeds = {};
      for (const [name, { type, values, shape }] of Object.entries(inputs)) {
        feeds[name] = new ort.Tensor(type, ARRAYS[type](values), shape);
      }
      served.push(Array.from((await session.run(feeds)).y.data));
    }
  }
  fs.writeFileSync(process.argv[3], JSON.stringify(served));
}

main();
