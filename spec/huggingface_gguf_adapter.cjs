// The npm package @huggingface/gguf behind the command protocol, as a reader of headers only.
//
//     npm install --prefix peers @huggingface/gguf
//     NODE_PATH=peers/node_modules uqff conformance --command "node spec/huggingface_gguf_adapter.cjs"
//
// The package judges each file, and this adapter only spells the result.

const { readdirSync } = require("node:fs");
const { join } = require("node:path");
const { createInterface } = require("node:readline");
const { GGMLQuantizationType, GGUFValueType, gguf, ggufAllShards } = require("@huggingface/gguf");

const CLAIMS = { features: ["gguf", "ggml", "mxfp4"], without: ["payloads"], serve: true };
const PREAMBLE_FIELDS = ["version", "tensor_count", "kv_count"]; // listed among the keys
const FLOAT_TYPES = [GGUFValueType.FLOAT32, GGUFValueType.FLOAT64];

function spellValue(value, isFloat) {
  if (Array.isArray(value)) return value.map((item) => spellValue(item, isFloat));
  if (!isFloat) return typeof value === "boolean" ? value : String(value);
  const bits = Buffer.alloc(8);
  bits.writeDoubleBE(value);
  return bits.toString("hex");
}

async function decode(folder) {
  const path = join(folder, readdirSync(folder).sort()[0]);
  const { typedMetadata } = await gguf(path, { allowLocalFile: true, typedMetadata: true });
  const metadata = {};
  for (const [name, { value, type, subType }] of Object.entries(typedMetadata)) {
    if (PREAMBLE_FIELDS.includes(name)) continue;
    metadata[name] = spellValue(value, FLOAT_TYPES.includes(subType ?? type));
  }
  const { shards } = await ggufAllShards(path, { allowLocalFile: true });
  const tensors = {};
  for (const { name, dtype, shape } of shards.flatMap((shard) => shard.tensorInfos)) {
    const type = GGMLQuantizationType[dtype]?.toLowerCase().replace("_k", "k");
    tensors[name] = { type, shape: shape.map(String).reverse() };
  }
  return { verdict: "valid", metadata, tensors };
}

async function answerCall([call, folder]) {
  if (call === "features") return CLAIMS;
  return decode(folder).catch((error) => ({ verdict: "invalid", message: String(error) }));
}

async function main(args) {
  if (args[0] === "serve") {
    for await (const line of createInterface({ input: process.stdin })) {
      console.log(JSON.stringify(await answerCall(JSON.parse(line))));
    }
    return;
  }
  const answer = await answerCall(args);
  console.log(JSON.stringify(answer));
  process.exitCode = answer.verdict === "invalid" ? 1 : 0;
}

main(process.argv.slice(2));
