// Usage: node run_client.mjs openai|ai BASE_URL. Runs a streamed tool loop, and prints the result.
const [name, baseURL] = process.argv.slice(2);
const question = "What is the weather in Oslo?";
const cities = [];

function getWeather({ city }) {
  cities.push(city);
  return `Sunny in ${city}`;
}

async function runOpenAI() {
  const { default: OpenAI } = await import("openai");
  const parameters = { type: "object", properties: { city: { type: "string" } } };
  const definition = { name: "get_weather", parameters, parse: JSON.parse, function: getWeather };
  return new OpenAI({ baseURL, apiKey: "unused" }).chat.completions
    .runTools({
      model: "any",
      stream: true,
      messages: [{ role: "user", content: question }],
      tools: [{ type: "function", function: definition }],
    })
    .finalContent();
}

async function runAI() {
  const { createOpenAICompatible } = await import("@ai-sdk/openai-compatible");
  const { stepCountIs, streamText, tool } = await import("ai");
  const { z } = await import("zod");
  const inputSchema = z.object({ city: z.string() });
  return streamText({
    model: createOpenAICompatible({ name: "ferrule", baseURL })("any"),
    prompt: question,
    tools: { get_weather: tool({ inputSchema, execute: getWeather }) },
    stopWhen: stepCountIs(3),
  }).text;
}

const answer = await { openai: runOpenAI, ai: runAI }[name]();
console.log(JSON.stringify({ answer, cities }));
