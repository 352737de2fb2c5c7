//! Reading a YAML or JSON file, and finding the line of a key in it afterwards.

use std::{cell::OnceCell, collections::BTreeSet, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use crate::resources::Mistake;

const MAX_FILE_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LoadError {
    pub file: String,
    pub line: Option<u64>,
    /// Starts with the key, if the error is about one.
    pub message: String,
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        // Keys and file names are users' text, and this goes to a terminal.
        f.write_str(&format!("{}{line}: {}", self.file, self.message).replace(char::is_control, "\u{fffd}"))
    }
}

impl std::error::Error for LoadError {}

/// Whether `yes`, `no`, `on` and `off` are booleans, as for kubectl, or text, as for RelayFabric.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Yaml11,
    Yaml12,
}

pub(crate) struct File<'a> {
    pub name: &'a str,
    bytes: &'a [u8],
    version: Version,
    /// Read only once there is an error to place.
    outlines: OnceCell<Vec<Spanned<Outline>>>,
    no_break_lines: OnceCell<BTreeSet<u64>>,
}

impl<'a> File<'a> {
    pub fn new(name: &'a str, bytes: &'a [u8], version: Version) -> Self {
        Self { name, bytes, version, outlines: OnceCell::new(), no_break_lines: OnceCell::new() }
    }

    /// The line of the key at `place`, or else of the nearest key around it.
    pub fn line(&self, document: usize, place: &str) -> Option<u64> {
        let root = self.outlines.get_or_init(|| self.parse().unwrap_or_default()).get(document)?;
        Some(root.value.line(place).unwrap_or(root.referenced.line()))
    }

    pub fn error(&self, document: usize, mistake: &Mistake) -> LoadError {
        self.error_at(self.line(document, &mistake.place), mistake.to_string())
    }

    fn error_at(&self, line: Option<u64>, mut message: String) -> LoadError {
        // Text copied from a web page brings these, and nobody can see them.
        let has_no_break_space = |text: &[u8]| text.windows(2).any(|pair| pair == "\u{a0}".as_bytes());
        let numbers = self.no_break_lines.get_or_init(|| {
            let lines = (1..).zip(self.bytes.split(|byte| *byte == b'\n'));
            lines.filter(|(_, text)| has_no_break_space(text)).map(|(number, _)| number).collect()
        });
        if let Some(number) = line.and_then(|line| numbers.range(line.saturating_sub(1)..=line).next()) {
            message += &format!(" (line {number} has a no-break space, which YAML does not read as a space)");
        }
        LoadError { file: self.name.to_owned(), line, message }
    }

    /// The parser trips over these up to two lines later, or with words that do not name them.
    fn foreign_syntax(&self, line: Option<u64>) -> Option<String> {
        let lines = (1..=line?).zip(self.bytes.split(|byte| *byte == b'\n'));
        lines.skip(line?.saturating_sub(3) as usize).find_map(|(number, text)| {
            match text.trim_ascii_start() {
                [b'/', b'/' | b'*', ..] => {
                    Some(format!(" (line {number} is not a comment here: start it with #)"))
                }
                [b'`', b'`', b'`', ..] => Some(format!(" (remove the Markdown fence on line {number})")),
                _ => None,
            }
        })
    }

    /// The documents that are not empty.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>, LoadError> {
        let error = |line, message| self.error_at(line, message);
        if self.bytes.len() > MAX_FILE_BYTES {
            return Err(error(None, format!("the file is over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let options = serde_saphyr::options! {
            // A snippet could show a Secret's value.
            with_snippet: false,
            strict_booleans: self.version == Version::Yaml12,
            legacy_octal_numbers: self.version == Version::Yaml11,
            reject_unsupported_tags: true,
            // Room for 100,000 Routes. What aliases expand to has bounds of its own.
            budget: serde_saphyr::budget! {
                max_documents: 250_000,
                max_nodes: 5_000_000,
                max_events: 10_000_000,
                enforce_alias_anchor_ratio: false,
            },
        };
        serde_saphyr::from_slice_multiple_with_options(self.bytes, options).map_err(|cause| {
            let message = match cause {
                // The parser would quote it, and it may be a password.
                serde_saphyr::Error::UnsupportedTag { .. } => {
                    "unsupported tag: a value that starts with ! needs quotes".into()
                }
                _ => cause.render_with_formatter(&serde_saphyr::UserMessageFormatter),
            };
            let line = cause.location().map(|location| location.line());
            error(line, message + &self.foreign_syntax(line).unwrap_or_default())
        })
    }
}

/// The keys and items under a node, each as its step in a place (`.key` or `[0]`) with its line.
#[derive(Default)]
struct Outline(Vec<(String, u64, Outline)>);

impl Outline {
    fn line(&self, place: &str) -> Option<u64> {
        self.0.iter().find_map(|(step, line, inner)| {
            let rest = place.trim_start_matches('.').strip_prefix(step)?;
            (rest.is_empty() || rest.starts_with(['.', '['])).then(|| inner.line(rest).unwrap_or(*line))
        })
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E: Error>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    leaves!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push((format!("[{}]", self.0.len()), item.referenced.line(), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, inner)) = entries.next_entry::<Spanned<String>, Self>()? {
            self.0.push((key.value, key.referenced.line(), inner));
        }
        Ok(self)
    }
}
