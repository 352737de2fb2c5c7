//! A frame's CBOR as a tree of bounded size, and typed access to it. No error quotes what was read.

use bytes::Bytes;
use minicbor::{Decoder, Encode, Encoder, data::Type, encode::Write};

use super::{FrameError, MAX_DEPTH, MAX_ITEMS};
use crate::Text;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Item {
    Null,
    Bool(bool),
    Integer(minicbor::data::Int),
    Float(f64),
    Text(Text),
    Bytes(Bytes),
    Array(Vec<Item>),
    Map(Vec<(Item, Item)>),
    /// Valid CBOR that no field takes, such as a tagged value.
    Other,
}

impl From<minicbor::decode::Error> for FrameError {
    fn from(error: minicbor::decode::Error) -> Self {
        Self::NotCbor(error.to_string())
    }
}

struct Parser<'a> {
    input: &'a Bytes,
    decoder: Decoder<'a>,
    items_left: usize,
}

impl Parser<'_> {
    fn item(&mut self, depth: usize) -> Result<Item, FrameError> {
        self.items_left = self.items_left.checked_sub(1).ok_or(FrameError::TooManyItems)?;
        let (input, decoder) = (self.input, &mut self.decoder);
        Ok(match decoder.datatype()? {
            Type::Null | Type::Undefined => decoder.skip().map(|()| Item::Null)?,
            Type::Simple => decoder.skip().map(|()| Item::Other)?,
            Type::Bool => Item::Bool(decoder.bool()?),
            Type::F16 | Type::F32 | Type::F64 => Item::Float(decoder.f64()?),
            Type::String => Item::Text(decoder.str()?.into()),
            Type::StringIndef => Item::Text(decoder.str_iter()?.collect::<Result<String, _>>()?.into()),
            Type::Bytes => Item::Bytes(input.slice_ref(decoder.bytes()?)),
            Type::BytesIndef => {
                let mut whole = Vec::new();
                decoder.bytes_iter()?.try_for_each(|part| part.map(|part| whole.extend(part)))?;
                Item::Bytes(whole.into())
            }
            Type::Array | Type::ArrayIndef | Type::Map | Type::MapIndef | Type::Tag if depth == MAX_DEPTH => {
                return Err(FrameError::TooDeep);
            }
            Type::Array | Type::ArrayIndef => {
                let length = decoder.array()?;
                Item::Array(self.repeat(length, |parser| parser.item(depth + 1))?)
            }
            Type::Map | Type::MapIndef => {
                let length = decoder.map()?;
                let entry = |parser: &mut Self| Ok((parser.item(depth + 1)?, parser.item(depth + 1)?));
                Item::Map(self.repeat(length, entry)?)
            }
            Type::Tag => {
                decoder.tag()?;
                self.item(depth + 1).map(|_| Item::Other)?
            }
            // The many types of integer, or else an error.
            _ => Item::Integer(decoder.int()?),
        })
    }

    /// Allocates as it reads, since `length` is only a claim.
    fn repeat<T>(
        &mut self,
        length: Option<u64>,
        one: impl Fn(&mut Self) -> Result<T, FrameError>,
    ) -> Result<Vec<T>, FrameError> {
        let mut all = Vec::new();
        while length != Some(all.len() as u64) {
            if length.is_none() && self.decoder.datatype()? == Type::Break {
                self.decoder.set_position(self.decoder.position() + 1);
                break;
            }
            all.push(one(self)?);
        }
        Ok(all)
    }
}

impl Item {
    /// Bytes share `input`.
    pub fn parse(input: &Bytes) -> Result<Self, FrameError> {
        let mut parser = Parser { input, decoder: Decoder::new(input), items_left: MAX_ITEMS };
        let item = parser.item(0)?;
        if parser.decoder.position() < input.len() {
            return Err(FrameError::NotCbor("more follows the first item".into()));
        }
        Ok(item)
    }

    pub fn map<'a>(fields: impl IntoIterator<Item = (&'a str, Item)>) -> Self {
        Self::Map(fields.into_iter().map(|(name, value)| (Self::Text(name.into()), value)).collect())
    }
}

impl<C> Encode<C> for Item {
    fn encode<W: Write>(
        &self,
        out: &mut Encoder<W>,
        context: &mut C,
    ) -> Result<(), minicbor::encode::Error<W::Error>> {
        match self {
            Self::Null | Self::Other => out.null()?.ok(),
            Self::Bool(value) => out.bool(*value)?.ok(),
            Self::Integer(value) => out.int(*value)?.ok(),
            Self::Float(value) => out.f64(*value)?.ok(),
            Self::Text(text) => out.str(text)?.ok(),
            Self::Bytes(bytes) => out.bytes(bytes)?.ok(),
            Self::Array(items) => items.encode(out, context),
            Self::Map(entries) => {
                out.map(entries.len() as u64)?;
                entries.iter().try_for_each(|(key, value)| {
                    out.encode_with(key, context)?.encode_with(value, context)?.ok()
                })
            }
        }
    }
}

/// What a field of a frame can hold.
pub(super) trait Field: Sized {
    /// `name` is the field's, for the error.
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError>;
    fn item(&self) -> Item;
}

/// The fields of a map, in any order. Those that nobody asks for are ignored.
pub(super) struct Fields<'a>(pub &'a [(Item, Item)]);

impl<'a> Fields<'a> {
    pub fn of(item: &'a Item, name: &'static str) -> Result<Self, FrameError> {
        match item {
            Item::Map(entries) => Ok(Self(entries)),
            _ => Err(FrameError::WrongType(name, "a map")),
        }
    }

    fn find<T: Field>(&self, name: &'static str) -> Result<Option<T>, FrameError> {
        let entry = self.0.iter().find(|(key, _)| matches!(key, Item::Text(key) if key == name));
        entry.map(|(_, value)| T::read(value, name)).transpose()
    }

    pub fn required<T: Field>(&self, name: &'static str) -> Result<T, FrameError> {
        self.find(name)?.ok_or(FrameError::Missing(name))
    }

    pub fn or<T: Field>(&self, name: &'static str, absent: T) -> Result<T, FrameError> {
        Ok(self.find(name)?.unwrap_or(absent))
    }
}

impl Field for bool {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        match item {
            Item::Bool(value) => Ok(*value),
            _ => Err(FrameError::WrongType(name, "true or false")),
        }
    }

    fn item(&self) -> Item {
        Item::Bool(*self)
    }
}

macro_rules! integer_fields {
    ($($integer:ty: $expected:literal),*) => {$(
        impl Field for $integer {
            fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
                let value = if let Item::Integer(value) = item { (*value).try_into().ok() } else { None };
                value.ok_or(FrameError::WrongType(name, $expected))
            }

            fn item(&self) -> Item {
                Item::Integer((*self).into())
            }
        }
    )*};
}

integer_fields!(u8: "a byte", u32: "a uint32", u64: "a uint64", i64: "an int64");

impl Field for f64 {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        match item {
            Item::Float(value) => Ok(*value),
            Item::Integer(value) => Ok(i128::from(*value) as f64),
            _ => Err(FrameError::WrongType(name, "a number")),
        }
    }

    fn item(&self) -> Item {
        Item::Float(*self)
    }
}

impl Field for Text {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        let wrong = FrameError::WrongType(name, "UTF-8 text");
        match item {
            Item::Text(text) => Ok(text.clone()),
            Item::Bytes(bytes) => str::from_utf8(bytes).map(Text::new).or(Err(wrong)),
            _ => Err(wrong),
        }
    }

    fn item(&self) -> Item {
        Item::Text(self.clone())
    }
}

impl Field for Bytes {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        match item {
            Item::Bytes(bytes) => Ok(bytes.clone()),
            Item::Text(text) => Ok(Bytes::from_owner(text.clone())),
            Item::Array(_) => Vec::<u8>::read(item, name).map(Self::from),
            _ => Err(FrameError::WrongType(name, "a byte string")),
        }
    }

    fn item(&self) -> Item {
        Item::Bytes(self.clone())
    }
}

impl<T: Field> Field for Option<T> {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        (*item != Item::Null).then(|| T::read(item, name)).transpose()
    }

    fn item(&self) -> Item {
        self.as_ref().map_or(Item::Null, T::item)
    }
}

impl<T: Field> Field for Vec<T> {
    fn read(item: &Item, name: &'static str) -> Result<Self, FrameError> {
        match item {
            Item::Array(items) => items.iter().map(|item| T::read(item, name)).collect(),
            _ => Err(FrameError::WrongType(name, "an array")),
        }
    }

    fn item(&self) -> Item {
        Item::Array(self.iter().map(T::item).collect())
    }
}
