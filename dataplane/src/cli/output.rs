//! Writing for people and for pipes. Whatever users chose the text of is escaped on its way out.

use std::{
    fmt::{Display, Write as _},
    io::{self, Write},
    time::Duration,
};

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Table, Width, presets};
use console::{Term, style};
use indicatif::HumanCount;
use jiff::Timestamp;
use serde::Serialize;

/// A table's last column wraps to the terminal, but not into less than this.
const NARROWEST: u16 = 24;
/// How much of a destination's words a listing shows, in characters.
const BRIEF: usize = 100;

/// The reader has had enough, as `head` does. The command ends without complaint.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct PipeClosed;

pub fn write_failed(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => PipeClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

pub fn write(bytes: &[u8]) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(write_failed)
}

/// A line, or several, that are already escaped.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    write(format!("{text}\n").as_bytes())
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(escape_lines(serde_json::to_string_pretty(value)?))
}

pub fn print_json_line(value: &impl Serialize) -> anyhow::Result<()> {
    print(escape(&serde_json::to_string(value)?))
}

/// To standard error, which may be closed too.
pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape_lines(text.to_string()));
}

/// Spells out what could move the cursor or reorder the line. The escapes are JSON's, so JSON stays valid.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match character {
            '\n' | '\r' | '\t' => escaped.extend(character.escape_default()),
            _ if reorders || character.is_control() => {
                let _ = write!(escaped, "\\u{:04x}", u32::from(character));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// Like [`escape`], but it keeps line feeds and tabs, and takes any bytes.
pub fn escape_lines(text: impl AsRef<[u8]>) -> String {
    const KEPT: [char; 2] = ['\n', '\t'];
    let mut escaped = String::new();
    for chunk in text.as_ref().utf8_chunks() {
        for piece in chunk.valid().split_inclusive(KEPT) {
            let (words, kept) = piece.split_at(piece.trim_end_matches(KEPT).len());
            escaped.extend([&escape(words), kept]);
        }
        escaped.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    escaped
}

/// Columns of numbers line up on the right, and one that is empty throughout is left out.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let shown: Vec<_> = (0..N).filter(|&index| rows.iter().any(|row| !row[index].is_empty())).collect();
    let mut table = Table::new();
    table.set_header(shown.iter().map(|&index| header[index]));
    table.add_rows(rows.iter().map(|row| shown.iter().map(|&index| escape(&row[index]))));
    for (column, &index) in table.column_iter_mut().zip(&shown) {
        if rows.iter().all(|row| row[index].bytes().all(|byte| byte.is_ascii_digit() || byte == b',')) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let text = lay_out(table);
    let (first, rest) = text.split_once('\n').unwrap_or((&text, ""));
    format!("{}\n{rest}", style(first).bold())
}

/// Names and their values, without those that are empty.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let mut table = Table::new();
    table.add_rows(given.map(|(name, value)| [escape(name), escape(&value)]));
    lay_out(table)
}

fn lay_out(mut table: Table) -> String {
    table.load_style(presets::NOTHING);
    let widths = table.column_max_content_widths();
    for (column, width) in table.column_iter_mut().zip(&widths) {
        let wraps = column.index + 1 == widths.len() && *width > NARROWEST;
        let constraint = if wraps {
            ColumnConstraint::LowerBoundary(Width::Fixed(NARROWEST))
        } else {
            ColumnConstraint::ContentWidth
        };
        column.set_constraint(constraint).set_padding((0, 2));
    }
    if let Some((_, width)) = Term::stdout().size_checked() {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    table.trim_fmt()
}

/// The start of a text that may be a whole error page, for a row among many.
pub fn brief(text: &str) -> String {
    match text.char_indices().nth(BRIEF) {
        Some((cut, _)) => format!("{}…", &text[..cut]),
        None => text.to_owned(),
    }
}

pub fn number(count: u64) -> String {
    HumanCount(count).to_string()
}

/// `1 Route`, `2 Routes`, `3 Policies`.
pub fn counted(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{} {stem}ies", number(count)),
        (_, None) => format!("{} {noun}s", number(count)),
    }
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// In its two largest units, such as `3h 12m`.
fn span(duration: Duration) -> String {
    let exact = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// How far `time` is from now, either way.
pub fn age(time: Timestamp) -> String {
    span(Timestamp::now().duration_since(time).unsigned_abs())
}

pub fn relative(time: Timestamp) -> String {
    if time > Timestamp::now() { format!("in {}", age(time)) } else { format!("{} ago", age(time)) }
}

pub fn moment(time: Timestamp) -> String {
    format!("{time:.3} ({})", relative(time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_keeps_its_lines_and_loses_its_control_sequences() {
        assert_eq!(
            escape_lines(b"caf\xc3\xa9\t\x1b[2J\r\xc2\x9b\xff\n"),
            "café\t\\u001b[2J\\r\\u009b\\xff\n"
        );
    }

    #[test]
    fn escaped_json_means_the_same_and_holds_no_controls() {
        let text = "é\u{1b}[2J\u{9b}\u{7f}\u{202e}\r\n\\";
        let escaped = escape(&serde_json::to_string(text).unwrap());
        assert_eq!(escaped, r#""é\u001b[2J\u009b\u007f\u202e\r\n\\""#);
        assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), text);
    }
}
