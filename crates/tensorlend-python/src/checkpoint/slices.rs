//! Python's subscripts, as the slices of a load.

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PySlice, PyTuple};
use storage_checkpoint::Slice;

use crate::error::{UnsupportedError, type_name};

/// Reads what would stand between the brackets of the tensor called `name`.
pub fn parse(name: &str, subscripts: &Bound<'_, PyAny>) -> PyResult<Vec<Slice>> {
    let parse_one = |subscript: &Bound<'_, PyAny>| {
        if subscript.is_instance_of::<PyEllipsis>() {
            return Ok(Slice::ELLIPSIS);
        }
        if !subscript.is_instance_of::<PySlice>() {
            return integer(name, subscript).map(Slice::index);
        }
        let [start, stop, step] = ["start", "stop", "step"].map(|field| {
            let value = subscript.getattr(field)?;
            (!value.is_none()).then(|| integer(name, &value)).transpose()
        });
        Ok(Slice::new(start?, stop?, step?.unwrap_or(1)))
    };
    match subscripts.cast::<PyTuple>() {
        Ok(several) => several.iter().map(|subscript| parse_one(&subscript)).collect(),
        Err(_) => parse_one(subscripts).map(|only| vec![only]),
    }
}

fn integer(name: &str, value: &Bound<'_, PyAny>) -> PyResult<isize> {
    match value.extract::<isize>() {
        // As a subscript of a tensor, a bool is a mask and not a position.
        Ok(number) if !value.is_instance_of::<PyBool>() => Ok(number),
        Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
            Ok(if value.lt(0)? { isize::MIN } else { isize::MAX })
        }
        _ => Err(UnsupportedError::new_err(format!(
            "cannot slice {name:?} by a {}: give a slice of integers, an integer, ... or a tuple \
             of those",
            type_name(value)
        ))),
    }
}
