// What `src/bin/page.rs` exports.

export default function init(): Promise<void>;
export function maxSide(): number;

export class Frame {
  width: number;
  target: Uint8Array;
  fit: Uint8Array;
  loss: number;
  splats: number;
  steps: number;
  free(): void;
}

export class Trainer {
  static start(width: number, rgba?: Uint8Array): Promise<Trainer>;
  static resume(checkpoint: Uint8Array): Promise<Trainer>;
  checkpoint(): Promise<Uint8Array<ArrayBuffer>>;
  advance(steps: number): Promise<Frame>;
  free(): void;
}
