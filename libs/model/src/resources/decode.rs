//! From JSON to a spec, with the place of any mistake.

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};

use super::Mistake;

/// Decodes the value at `root`, refusing unknown keys even in Kubernetes' own types, which skip them.
pub(crate) fn decode<T: DeserializeOwned>(root: &str, value: serde_json::Value) -> Result<T, Mistake> {
    let value = if value.is_null() { serde_json::json!({}) } else { value };
    let mut unknown = None;
    let mut skipped = |path: serde_ignored::Path| {
        unknown.get_or_insert_with(|| place_of(root, &path));
    };
    let decoded = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut skipped));
    let decoded = decoded.map_err(|error| match error.path().iter().len() {
        0 => Mistake::new(root, error.inner()),
        _ => Mistake::new(format!("{root}.{}", error.path()), in_plain_words(error.inner())),
    })?;
    unknown.map_or(Ok(decoded), |place| Err(Mistake::new(place, "unknown field")))
}

/// Serde names the Rust type of a number, and does not know that YAML reads `no` as false.
fn in_plain_words(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let (found, most) = match message.rsplit_once("expected ") {
        Some((found, "u8")) => (found, u8::MAX.into()),
        Some((found, "u16")) => (found, u16::MAX.into()),
        Some((found, "u32")) => (found, u32::MAX.into()),
        Some((found, "u64")) => (found, u64::MAX),
        Some((found, "a string")) if found.contains("boolean") || found.contains("integer") => {
            return message + ": put it in quotes";
        }
        _ => return message,
    };
    let range = if found.contains("integer") {
        format!(" from 0 to {most}")
    } else {
        ", in digits and without quotes".into()
    };
    format!("{found}expected a whole number{range}")
}

pub(crate) fn place_of(root: &str, path: &serde_ignored::Path) -> String {
    use serde_ignored::Path;
    match path {
        Path::Root => root.to_owned(),
        Path::Seq { parent, index } => format!("{}[{index}]", place_of(root, parent)),
        Path::Map { parent, key } => format!("{}.{key}", place_of(root, parent)),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => {
            place_of(root, parent)
        }
    }
}

/// Reads a [`super::Resource`]'s spec through [`decode`]. The code that serde makes for the specs is large,
/// and this way there is one copy of it, not one for each parser.
pub(super) fn spec<'de, D: Deserializer<'de>, S: DeserializeOwned>(
    deserializer: D,
) -> Result<Result<S, String>, D::Error> {
    match Result::deserialize(deserializer)? {
        Ok(spec) => decode("spec", spec).map(Ok).map_err(D::Error::custom),
        Err(why) => Ok(Err(why)),
    }
}
