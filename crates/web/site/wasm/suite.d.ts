// What `src/bin/suite.rs` exports.

export default function init(): Promise<void>;
export function run(job: string, input: Uint8Array): Promise<string>;
export function isSpoiled(): Promise<boolean>;
