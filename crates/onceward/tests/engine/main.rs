//! One test for each rule of the engine. Time is paused wherever it matters.

mod admin;
mod batching;
mod cache;
mod codec;
mod damage;
mod doubts;
mod encryption;
mod fingerprints;
mod formats;
mod identity;
mod inbox;
mod leases;
mod lifecycle;
mod memory;
mod outages;
mod policy;
mod policy_files;
mod recovery;
mod results;
mod signals;
mod steps;
mod superseded;
mod support;
mod verdicts;
mod waiting;
