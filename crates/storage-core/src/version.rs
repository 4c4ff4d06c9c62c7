/// The version of everything that crosses between processes: handles, ledgers, rings and frames.
pub const WIRE_VERSION: u32 = 1;
