//! Arrays, whose library, dtype and shapes are compared with the node before any is built.

use pyo3::prelude::*;
use smallvec::SmallVec;
use treepack_format::cost::Budget;
use treepack_format::dtype::Dtype;
use treepack_format::{Arrays, Column, Library, Visit, Visitor};

use super::Typed;
use crate::decode::decoder::arrays::foreign_dtype;
use crate::decode::expected::{ArrayRule, Slot};
use crate::errors::{BoxedError, Result, text_of};
use crate::raw::Object;
use crate::{callbacks, dtypes, libraries};

impl Typed<'_, '_, '_> {
    pub fn arrays(
        &mut self,
        slot: Slot,
        (column, arrays): (&Column, &Arrays),
        visit: Visit,
        budget: &mut Budget,
    ) -> Result {
        let (py, reader, style) = (self.decoder.py, self.decoder.reader, arrays.style);
        let dtype = arrays.dtype(&reader)?;
        let converted = match &self.decoder.options.arrays {
            Some(wanted) if self.decoder.converts(style, visit) => {
                self.decoder.interrupts.unpaused(|| converted_library(wanted, &dtype))?
            }
            _ => None,
        };
        let library = converted.unwrap_or(style.library);
        let mut rules = SmallVec::<[&ArrayRule; 4]>::new();
        for rule in &self.expected.node(slot).arrays {
            let has_library =
                rule.libraries.contains(&library.0) || (converted.is_some() && rule.cls.is_none());
            let has_rank =
                rule.sizes.as_ref().is_none_or(|sizes| sizes.len() == usize::from(style.rank));
            if has_library && has_rank && self.has_dtype(rule, &dtype)? {
                rules.push(rule);
            }
        }
        let takes_any_shape = |rule: &&ArrayRule| rule.sizes.iter().flatten().all(Option::is_none);
        if !rules.iter().any(takes_any_shape) {
            let mut item = 0;
            arrays.try_for_each(&reader, visit.span.items(), dtype.item_size(), |shape, _| {
                if !rules.iter().any(|rule| has_shape(rule, shape)) {
                    self.failed_item = Some(item);
                    self.decoder.interrupts.resume_collector();
                    let found = describe(py, library, &dtype, shape)?;
                    let how =
                        if library == style.library { "" } else { ", as arrays= converts it" };
                    return Err(self.expected.mismatch(slot, &(found + how)));
                }
                item += 1;
                Ok::<_, BoxedError>(self.decoder.interrupts.check(1)?)
            })?;
        }
        self.decoder.leaf(column, visit, budget)?;
        self.check_class(slot, &rules)
    }

    #[inline]
    fn has_dtype(&self, rule: &ArrayRule, dtype: &Dtype) -> PyResult<bool> {
        match (&rule.dtypes, dtype, &rule.other_dtype) {
            (None, ..) => Ok(true),
            (Some(own), Dtype::Plain(plain), None) => Ok(own.contains(plain)),
            (.., None) => Ok(false),
            (.., Some(is_dtype)) => self.decoder.interrupts.unpaused(|| {
                let py = self.decoder.py;
                match dtype {
                    // Building such a dtype would import `ml_dtypes`.
                    Dtype::Plain(plain) if !plain.is_in_numpy() => Ok(false),
                    _ => is_dtype.bind(py).call1((dtypes::to_numpy(py, dtype)?,))?.is_truthy(),
                }
            }),
        }
    }

    /// Checks the class of the arrays that were just built, which `device=` and `arrays=` have a say
    /// in. Those of a column are alike.
    #[inline]
    fn check_class(&self, slot: Slot, rules: &[&ArrayRule]) -> Result {
        let (Some(array), py) = (self.decoder.values.last(), self.decoder.py) else {
            return Ok(());
        };
        for rule in rules {
            let Some(class) = rule.cls.as_ref().map(|class| class.bind(py)) else { return Ok(()) };
            if array.is_exact_instance(class)
                || self.decoder.interrupts.unpaused(|| array.is_instance(class))?
            {
                return Ok(());
            }
        }
        self.decoder.interrupts.resume_collector();
        Err(self
            .expected
            .mismatch(slot, &array.get_type().fully_qualified_name()?.to_string_lossy()))
    }
}

/// The library whose arrays `arrays=` makes of this dtype. `None` if it leaves them as stored.
fn converted_library(wanted: &Object, dtype: &Dtype) -> PyResult<Option<Library>> {
    if matches!(dtype, Dtype::Plain(plain) if plain.name().ends_with("_x2")) {
        return Ok(None);
    }
    let conversion = libraries::conversion(wanted, &foreign_dtype(wanted.py(), dtype)?)?;
    Ok(Some(conversion.map_or(Library::NUMPY, |conversion| conversion.library)))
}

#[inline]
fn has_shape(rule: &ArrayRule, shape: &[usize]) -> bool {
    let mut axes = rule.sizes.iter().flatten().zip(shape);
    axes.all(|(expected, found)| expected.is_none_or(|size| size == *found))
}

#[cold]
fn describe(py: Python, library: Library, dtype: &Dtype, shape: &[usize]) -> PyResult<String> {
    let class = text_of(&callbacks::array_class_name(py, library)?)?;
    let dtype: String = text_of(&foreign_dtype(py, dtype)?)?.chars().take(200).collect();
    let shape = pyo3::types::PyTuple::new(py, shape)?;
    Ok(format!("a {class} of dtype {dtype} and shape {shape}"))
}
