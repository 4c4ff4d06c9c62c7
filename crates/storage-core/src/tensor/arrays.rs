//! Views for `ndarray`. Each is made from a slice, so `ndarray` checks its bounds again.

use ndarray::{ArrayRef, ArrayView, ArrayViewMut, Dimension, ShapeBuilder};

use super::{Tensor, TensorMut, cast};
use crate::{Element, Error, Pool, Result};

impl Tensor {
    /// A frozen host tensor as an array, with its strides and without a copy. `D` is its rank, or
    /// `IxDyn` for any. See [Soundness](crate#soundness).
    ///
    /// ```
    /// use storage_core::ndarray::{ArrayView2, array};
    /// use storage_core::{Pool, Tensor};
    ///
    /// let tensor = Tensor::from_array(&Pool::host(), &array![[1i32, 2], [3, 4]])?;
    /// let matrix: ArrayView2<i32> = tensor.as_array()?;
    /// assert_eq!(matrix.column(1).sum(), 6);
    /// # Ok::<(), storage_core::Error>(())
    /// ```
    pub fn as_array<T: Element, D: Dimension>(&self) -> Result<ArrayView<'_, T, D>> {
        self.expect::<T>()?;
        let (shape, elements) = (dimension::<D>(self.shape())?, self.storage.as_slice()?);
        let view = match cast(&elements[self.span()])? {
            [] => ArrayView::from_shape(shape, &[]),
            elements => ArrayView::from_shape(shape.strides(dimension(self.strides())?), elements),
        };
        view.map_err(|why| Error::invalid("tensor", why))
    }

    /// A frozen, contiguous copy of `array` in `pool`, which may be on any device.
    pub fn from_array<T: Element, D: Dimension>(
        pool: &Pool,
        array: &ArrayRef<T, D>,
    ) -> Result<Self> {
        let mut copy = TensorMut::allocate(pool, array.shape())?;
        if pool.device().is_host() {
            copy.as_array_mut::<D>()?.assign(array);
        } else {
            let in_order = array.as_standard_layout();
            copy.write(0, in_order.as_slice().expect("the layout is the standard one"))?;
        }
        Ok(copy.freeze())
    }
}

impl<T: Element> TensorMut<T> {
    /// A host tensor as an array to write. `D` is its rank, or `IxDyn` for any.
    pub fn as_array_mut<D: Dimension>(&mut self) -> Result<ArrayViewMut<'_, T, D>> {
        ArrayViewMut::from_shape(dimension::<D>(self.shape())?, self.as_mut_slice()?)
            .map_err(|why| Error::invalid("tensor", why))
    }
}

fn dimension<D: Dimension>(extents: &[usize]) -> Result<D> {
    if let Some(rank) = D::NDIM.filter(|&rank| rank != extents.len()) {
        let reason = format!("the tensor's shape {extents:?} is not of rank {rank}");
        return Err(Error::invalid("rank", reason));
    }
    let mut dimension = D::zeros(extents.len());
    dimension.as_array_view_mut().iter_mut().zip(extents).for_each(|(to, &from)| *to = from);
    Ok(dimension)
}
