//! The `turnout` binary as users run it. One test binary, since each more would be linked apart.

#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

mod admin;
mod cluster;
mod dead_letters;
mod edri;
mod edri_boundaries;
mod edri_overflow;
mod edri_stand_in;
mod edri_support;
mod edri_weak_points;
mod http;
mod link;
mod link_commands;
mod link_frames;
mod links;
mod manifest_tools;
mod mqtt;
mod plugins;
mod serve;
mod sidecar;
mod sidecar_edri;
mod sidecar_outbox;
mod support;
mod webhook;
