//! The text that a Route with `render` sends: tag, body, and notes on missing attachments.

use turnout_wire::Address;

use crate::{APP, key::hmac};

/// Holds the notes on attachments that were not stored, each starting with a line feed.
pub const DROPPED_HEADER: &str = "turnout-dropped";
pub(crate) const OMITTED_NOTE: &str = "\n[attachment omitted]";
const ELLIPSIS: &str = "…";
/// 48 bits: an even chance of one collision takes 20 million senders on one Route.
const ALIAS_BYTES: usize = 6;

pub fn oversize_note(name: &str, size: usize, limit: usize) -> String {
    format!("\n[dropped {}: {size} B over {limit} B limit]", one_line(name))
}

pub fn budget_note(name: &str) -> String {
    format!("\n[dropped {}: cas budget exceeded]", one_line(name))
}

pub(crate) fn constrained_note(medium: &str, name: &str) -> String {
    format!("\n[{medium} '{}' omitted — constrained transport]", one_line(name))
}

fn one_line(name: &str) -> String {
    name.replace(char::is_control, "\u{fffd}")
}

/// A sender's pseudonym on one Route. It starts with the alias that RelayFabric gives under the same key.
pub fn alias(key: &[u8; 32], source: &Address, sender: &str, route: &str) -> String {
    let protocol = source.protocol();
    // An application chooses its `sender`, so without its address it could take another's alias.
    let owner = if protocol == APP || sender.is_empty() { [source.endpoint(), "\0"] } else { ["", ""] };
    let parts = [protocol, "|", owner[0], owner[1], sender, "|", route].map(str::as_bytes);
    let prefix: String = protocol.chars().take(4).flat_map(char::to_uppercase).collect();
    format!("{prefix}-{}", hex::encode_upper(&hmac(key, &parts)[..ALIAS_BYTES]))
}

/// Cuts `text` to `limit` characters, the last an ellipsis. Says whether it did; 0 is no limit.
pub(crate) fn truncate_chars(text: &mut String, limit: usize) -> bool {
    let Some(kept) = limit.checked_sub(1) else { return false };
    let mut rest = text.char_indices().skip(kept);
    let (Some((end, _)), Some(_)) = (rest.next(), rest.next()) else { return false };
    text.truncate(end);
    text.push_str(ELLIPSIS);
    true
}

/// Cuts `text` to `limit` bytes, ending in an ellipsis if one fits. Says whether it did.
pub(crate) fn truncate_bytes(text: &mut String, limit: usize) -> bool {
    if text.len() <= limit {
        return false;
    }
    let ending = if limit < ELLIPSIS.len() { "" } else { ELLIPSIS };
    text.truncate(text.floor_char_boundary(limit - ending.len()));
    text.push_str(ending);
    true
}
