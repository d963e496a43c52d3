// JSON that changes no value in silence. A whole number that a double cannot hold is a BigInt.

import { randomUUID } from "node:crypto";

const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

export function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${MARK}${token}"` : token,
  );
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(MARK) ? BigInt(value.slice(MARK.length)) : value,
  );
}

export function stringify(whole) {
  const text = JSON.stringify(whole, (_, value) => {
    if (typeof value === "bigint") return MARK + value;
    if (typeof value === "number" && !Number.isFinite(value)) {
      throw new TypeError(`${value} cannot be stored as JSON`);
    }
    if ([Map, Set, Promise, Function].some((kind) => value instanceof kind)) {
      throw new TypeError(`a ${value.constructor.name} cannot be stored as JSON`);
    }
    return value;
  });
  return text.replace(MARKED, "$1");
}
