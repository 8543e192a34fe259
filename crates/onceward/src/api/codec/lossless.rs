//! Writes JSON, and refuses a value that would be read back as another.
//!
//! serde_json writes `Some(x)` as `x` and a NaN as `null`, and lets a map repeat a key. Its `Formatter` hook sees only
//! the `null`, so a serializer stands in front of serde_json's. It passes every call on unchanged, and looks at the
//! bytes that a `Some` or a map key came to.

use std::cell::RefCell;
use std::fmt::Display;
use std::io;
use std::ops::Range;

use serde::ser::{self, Serialize, Serializer};
use smallvec::SmallVec;

use crate::base::BoxError;

/// `serde_json::Value` reads an object whose first key starts so as a number or as embedded JSON.
const RESERVED_KEY_PREFIX: &[u8] = b"\"$serde_json::private::";

/// The bytes of `serde_json::to_vec`, unless they would lose part of the value.
pub(super) fn to_vec<T: Serialize>(value: &T) -> Result<Vec<u8>, BoxError> {
    let output = Output(RefCell::new(Vec::with_capacity(128)));
    match serde_json::to_writer(&output, &output.check(value)) {
        Ok(()) => Ok(output.0.into_inner()),
        // serde_json itself refuses a map key that it can't write as text.
        Err(error) if error.is_syntax() => Err(unsupported::<serde_json::Error>(error).into()),
        Err(error) => Err(error.into()),
    }
}

fn unsupported<E: ser::Error>(cause: impl Display) -> E {
    E::custom(format_args!("JSON can't hold this value: {cause}; use another codec"))
}

/// The JSON so far, which serde_json writes and the checks read in turn.
struct Output(RefCell<Vec<u8>>);

impl Output {
    fn check<T>(&self, inner: T) -> Checked<'_, T> {
        Checked { inner, output: self }
    }

    #[inline]
    fn len(&self) -> usize {
        self.0.borrow().len()
    }
}

impl io::Write for &Output {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.borrow_mut().write_all(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Wraps a value, a serializer or a compound, so that the checks reach every depth.
struct Checked<'a, T> {
    inner: T,
    output: &'a Output,
}

impl<T: Serialize> Serialize for Checked<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(self.output.check(serializer))
    }
}

macro_rules! forward_scalars {
    ($($method:ident($($argument:ident: $type:ty),*);)*) => {$(
        fn $method(self, $($argument: $type),*) -> Result<S::Ok, S::Error> {
            self.inner.$method($($argument),*)
        }
    )*};
}

macro_rules! forward_floats {
    ($($method:ident($type:ty);)*) => {$(
        fn $method(self, value: $type) -> Result<S::Ok, S::Error> {
            if !value.is_finite() {
                return Err(unsupported("a float is not finite"));
            }
            self.inner.$method(value)
        }
    )*};
}

macro_rules! forward_compounds {
    ($($method:ident($($argument:ident: $type:ty),*) -> $compound:ident;)*) => {$(
        type $compound = Checked<'a, S::$compound>;

        fn $method(self, $($argument: $type),*) -> Result<Self::$compound, S::Error> {
            Ok(self.output.check(self.inner.$method($($argument),*)?))
        }
    )*};
}

impl<'a, S: Serializer> Serializer for Checked<'a, S> {
    type Ok = S::Ok;
    type Error = S::Error;
    type SerializeMap = CheckedMap<'a, S::SerializeMap>;

    forward_scalars! {
        serialize_bool(value: bool);
        serialize_i8(value: i8);
        serialize_i16(value: i16);
        serialize_i32(value: i32);
        serialize_i64(value: i64);
        serialize_i128(value: i128);
        serialize_u8(value: u8);
        serialize_u16(value: u16);
        serialize_u32(value: u32);
        serialize_u64(value: u64);
        serialize_u128(value: u128);
        serialize_char(value: char);
        serialize_str(value: &str);
        serialize_bytes(value: &[u8]);
        serialize_none();
        serialize_unit();
        serialize_unit_struct(name: &'static str);
        serialize_unit_variant(name: &'static str, index: u32, variant: &'static str);
    }

    forward_floats! {
        serialize_f32(f32);
        serialize_f64(f64);
    }

    forward_compounds! {
        serialize_seq(len: Option<usize>) -> SerializeSeq;
        serialize_tuple(len: usize) -> SerializeTuple;
        serialize_tuple_struct(name: &'static str, len: usize) -> SerializeTupleStruct;
        serialize_tuple_variant(name: &'static str, index: u32, variant: &'static str, len: usize)
            -> SerializeTupleVariant;
        serialize_struct(name: &'static str, len: usize) -> SerializeStruct;
        serialize_struct_variant(name: &'static str, index: u32, variant: &'static str, len: usize)
            -> SerializeStructVariant;
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        let start = self.output.len();
        let done = self.inner.serialize_some(&self.output.check(value))?;
        if self.output.0.borrow()[start..] == *b"null" {
            return Err(unsupported("a `Some` is written as null, which is read back as `None`"));
        }
        Ok(done)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.inner.serialize_newtype_struct(name, &self.output.check(value))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.inner.serialize_newtype_variant(name, index, variant, &self.output.check(value))
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self::SerializeMap, S::Error> {
        Ok(CheckedMap { inner: self.inner.serialize_map(len)?, output: self.output, keys: SmallVec::new() })
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.inner.collect_str(value)
    }
}

macro_rules! impl_compounds {
    ($($compound:ident::$method:ident($($key:ident)?);)*) => {$(
        impl<S: ser::$compound> ser::$compound for Checked<'_, S> {
            type Ok = S::Ok;
            type Error = S::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Result<(), S::Error> {
                self.inner.$method($($key,)? &self.output.check(value))
            }

            fn end(self) -> Result<S::Ok, S::Error> {
                self.inner.end()
            }
        }
    )*};
}

impl_compounds! {
    SerializeSeq::serialize_element();
    SerializeTuple::serialize_element();
    SerializeTupleStruct::serialize_field();
    SerializeTupleVariant::serialize_field();
    SerializeStruct::serialize_field(key);
    SerializeStructVariant::serialize_field(key);
}

/// A map, or a struct with a flattened field.
struct CheckedMap<'a, S> {
    inner: S,
    output: &'a Output,
    /// Where each key is in the output.
    keys: SmallVec<[Range<usize>; 8]>,
}

impl<S: ser::SerializeMap> ser::SerializeMap for CheckedMap<'_, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), S::Error> {
        // A comma comes before each key but the first.
        let start = self.output.len() + usize::from(!self.keys.is_empty());
        self.inner.serialize_key(&self.output.check(key))?;
        self.keys.push(start..self.output.len());
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), S::Error> {
        self.inner.serialize_value(&self.output.check(value))
    }

    fn end(mut self) -> Result<S::Ok, S::Error> {
        let done = self.inner.end()?;
        let json = self.output.0.borrow();
        let text = |key: &Range<usize>| &json[key.clone()];
        if self.keys.first().is_some_and(|key| text(key).starts_with(RESERVED_KEY_PREFIX)) {
            return Err(unsupported("a map has a key that serde_json reserves"));
        }
        self.keys.sort_unstable_by_key(text);
        if self.keys.array_windows().any(|[one, other]| text(one) == text(other)) {
            return Err(unsupported("two keys of a map are written as the same text"));
        }
        Ok(done)
    }
}
