# cmake -B build -DCMAKE_PREFIX_PATH=/path/to/sdk && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(tensorlend_examples C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(tensorlend 0.1 REQUIRED)

foreach(name detector worker)
  foreach(language c cpp)
    add_executable(${name}_${language} ${name}.${language})
    target_link_libraries(${name}_${language} PRIVATE tensorlend::tensorlend)
  endforeach()
endforeach()
