//! The operation names that the product itself uses. They are part of record ids, so they never change.

/// The operation of the routes that name none of their own.
pub const HTTP_OPERATION: &str = "http";
pub(crate) const INBOX_OPERATION: &str = "inbox";
/// The operation under which a transactional step keeps its own record.
pub(crate) const STEP_OPERATION: &str = "step";

/// Refuses a name under which an application's records would mix with the product's.
pub(crate) fn check_unreserved(name: &str) -> Result<(), String> {
    if [HTTP_OPERATION, INBOX_OPERATION, STEP_OPERATION].contains(&name) {
        return Err(format!("the operation name {name:?} is reserved; choose another"));
    }
    Ok(())
}
