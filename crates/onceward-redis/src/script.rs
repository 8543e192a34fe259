//! The Lua script that applies conditional writes.

use std::sync::LazyLock;

use redis::{Arg, Cmd, Script};

const SOURCE: &str = include_str!("apply.lua");

/// Starts a call of the script by its digest, with room for this many arguments and bytes.
pub(crate) fn call(args: usize, bytes: usize) -> Cmd {
    static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
    let mut call = Cmd::with_capacity(args + 2, bytes + 64);
    call.arg("EVALSHA").arg(SCRIPT.get_hash());
    call
}

/// The same call with the script's text, for a server that has not seen it or has forgotten it.
pub(crate) fn with_source(call: &Cmd) -> Cmd {
    let mut full = redis::cmd("EVAL");
    full.arg(SOURCE);
    for arg in call.args_iter().skip(2) {
        if let Arg::Simple(bytes) = arg {
            full.arg(bytes);
        }
    }
    full
}
