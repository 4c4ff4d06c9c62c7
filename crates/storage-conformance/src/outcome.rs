/// The result of a case, or of the code that an enrolment supplies.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
