//! The model, driven as its users drive it: manifests in, decisions out.

mod clients;
mod conditions;
mod files;
mod import;
mod policies;
mod rendering;
mod reports;
mod routes;
mod secrets;
mod support;
mod switches;
