//! An object of a custom type in a row: its name, and the start of its state.

use crate::{BlobKind, Flavor, Group, Keys, Result, Scalar, SequenceKind, Token, Tokens, cost};

/// The most ints that a state can start with. A datetime has eight, from its year to its fold.
pub const MAX_NUMBERS: usize = 8;

/// The parts of the object's state are its `numbers`, and then the last `stacked` values that the
/// visitor received.
#[derive(Debug, Clone, Copy)]
pub struct RowObject<'a> {
    pub flavor: Flavor,
    pub name: &'a [u8],
    /// The tuple or dict that holds the parts, which is not visited itself. `None` if the state is
    /// a single part.
    pub group: Option<Group>,
    /// The keys, if the group is a dict.
    pub keys: Keys<'a>,
    /// The ints that a built-in value's state starts with, which are not visited either.
    pub numbers: &'a [i64],
    pub stacked: usize,
}

impl<'a> RowObject<'a> {
    /// Moves `tokens` from the type's name to the first stacked part. `numbers` is where to put the
    /// leading ints. Without it, they are stacked, and so is a dict.
    #[inline(always)]
    pub(crate) fn parse<'t: 'a>(
        tokens: &mut Tokens<'t>,
        flavor: Flavor,
        numbers: Option<&'a mut [i64; MAX_NUMBERS]>,
    ) -> Result<Self> {
        let name = tokens.name()?;
        let group = tokens.next_if(|token| match token {
            Token::Sequence(SequenceKind::Tuple, count) => Some(Group::Tuple(count)),
            Token::Dict(count) if flavor.has_fields() && numbers.is_some() => {
                Some(Group::Record(count))
            }
            _ => None,
        });
        let (count, keys) = match group {
            Some(Group::Record(count)) => (count, count),
            Some(Group::Tuple(count)) => (count, 0),
            None => (1, 0),
        };
        let keys = Keys { bytes: tokens.keys(keys)?, count: keys, row: tokens.end };
        let numbers = match numbers {
            Some(numbers) if flavor == Flavor::Value => {
                leading_ints(tokens, &mut numbers[..count.min(MAX_NUMBERS)])
            }
            _ => &[],
        };
        Ok(Self { flavor, name, group, keys, numbers, stacked: count - numbers.len() })
    }

    /// What is charged for the object and its group.
    #[inline(always)]
    pub(crate) fn cost(&self) -> usize {
        let group = match self.group {
            Some(Group::Record(count)) => {
                cost::row_dict(count) + cost::row_keys(count, self.keys.bytes.len())
            }
            Some(Group::Tuple(count)) => cost::row_sequence(SequenceKind::Tuple, count),
            None => 0,
        };
        cost::ROW_OBJECT + cost::row_blob(BlobKind::Str, self.name.len()) + group
    }
}

/// Reads as many ints as come next and fit in `numbers`.
#[inline(always)]
fn leading_ints<'n>(tokens: &mut Tokens, numbers: &'n mut [i64]) -> &'n [i64] {
    let as_int = |token| if let Token::Scalar(Scalar::Int(int)) = token { Some(int) } else { None };
    let mut read = 0;
    while read < numbers.len()
        && let Some(int) = tokens.natural().map(i64::from).or_else(|| tokens.next_if(as_int))
    {
        (numbers[read], read) = (int, read + 1);
    }
    &numbers[..read]
}
